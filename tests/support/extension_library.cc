// A library that uses every part of lib_api.h. library_program.py drives it.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <set>

#include "lib_api.h"

using namespace mxnet::ext;
using Attrs = std::unordered_map<std::string, std::string>;
using Tensors = std::vector<MXTensor>;
using Shapes = std::vector<std::vector<unsigned>>;
using Codes = std::vector<int>;

static std::string get(const Attrs& attrs, const char* key, const char* otherwise = "") {
  return attrs.count(key) ? attrs.at(key) : otherwise;
}
static float* floats(Tensors* tensors, int k) { return tensors->at(k).data<float>(); }

template <int Inputs, int Outputs>
MXReturnValue arity(const Attrs&, int* inputs, int* outputs) {
  *inputs = Inputs, *outputs = Outputs;
  return MX_SUCCESS;
}
MXReturnValue sameShape(const Attrs&, Shapes* in, Shapes* out) {
  for (auto& shape : *in) shape = in->at(0);
  for (auto& shape : *out) shape = in->at(0);
  return MX_SUCCESS;
}
MXReturnValue sameCode(const Attrs&, Codes* in, Codes* out) {
  for (int& code : *out) code = in->at(0);
  return MX_SUCCESS;
}
MXReturnValue onlyFloat(const Attrs&, Codes* in, Codes* out) {
  if (in->at(0) != kFloat32) {
    MX_ERROR_MSG << "only float32 will do";
    return MX_FAIL;
  }
  for (int& code : *in) code = kFloat32;
  for (int& code : *out) code = kFloat32;
  return MX_SUCCESS;
}
#define PLAIN_OP(name, inputs, outputs) \
  REGISTER_OP(name).setParseAttrs(arity<inputs, outputs>).setInferType(onlyFloat).setInferShape(sameShape)

// weigh(x, w) gives y = factor * x * w, and the sum of each row of y. It uses workspace.

MXReturnValue weighShape(const Attrs&, Shapes* in, Shapes* out) {
  if (in->at(0).size() != 2) {
    MX_ERROR_MSG << "x must be a matrix";
    return MX_FAIL;
  }
  in->at(1) = {in->at(0)[1]};
  *out = {in->at(0), {in->at(0)[0]}};
  return MX_SUCCESS;
}
MXReturnValue weigh(const Attrs& attrs, Tensors* in, Tensors* out, const OpResource& res) {
  int rows = in->at(0).shape[0], cols = in->at(0).shape[1];
  float factor = std::stof(get(attrs, "factor", "1"));
  float* scaled = static_cast<float*>(res.alloc_cpu(cols * sizeof(float)));
  for (int c = 0; c < cols; c++) scaled[c] = factor * floats(in, 1)[c];
  for (int r = 0; r < rows; r++) {
    floats(out, 1)[r] = 0;
    for (int c = 0; c < cols; c++)
      floats(out, 1)[r] += floats(out, 0)[r * cols + c] = floats(in, 0)[r * cols + c] * scaled[c];
  }
  return MX_SUCCESS;
}
MXReturnValue weighBack(const Attrs& attrs, Tensors* in, Tensors* out, const OpResource&) {
  if (in->size() != 6) return MX_FAIL;
  int rows = in->at(2).shape[0], cols = in->at(2).shape[1];
  float factor = std::stof(get(attrs, "factor", "1"));
  for (int c = 0; c < cols; c++) {
    floats(out, 1)[c] = 0;
    for (int r = 0; r < rows; r++) {
      float g = factor * (floats(in, 0)[r * cols + c] + floats(in, 1)[r]);
      floats(out, 0)[r * cols + c] = g * floats(in, 3)[c];
      floats(out, 1)[c] += g * floats(in, 2)[r * cols + c];
    }
  }
  return MX_SUCCESS;
}
PLAIN_OP(weigh, 2, 2).setInferShape(weighShape).setForward(weigh, "cpu").setBackward(weighBack, "cpu");

// cube keeps its slopes in its state. live_states counts the states that are not yet destroyed.

static int liveStates = 0;
struct Cube : CustomStatefulOp {
  std::vector<float> slopes;
  explicit Cube(size_t size) : slopes(size) { liveStates++; }
  ~Cube() override { liveStates--; }
  MXReturnValue Forward(Tensors* in, Tensors* out, const OpResource&) override {
    for (size_t k = 0; k < slopes.size(); k++) {
      float x = floats(in, 0)[k];
      slopes[k] = 3 * x * x, floats(out, 0)[k] = x * x * x;
    }
    return MX_SUCCESS;
  }
  MXReturnValue Backward(Tensors* in, Tensors* out, const OpResource&) override {
    for (size_t k = 0; k < slopes.size(); k++) floats(out, 0)[k] = floats(in, 0)[k] * slopes[k];
    return MX_SUCCESS;
  }
};
MXReturnValue makeCube(const Attrs&, const MXContext& device, const Shapes& shapes,
                       const Codes types, CustomStatefulOp** state) {
  size_t size = 1;
  for (unsigned n : shapes.at(0)) size *= n;
  *state = CustomStatefulOp::create<Cube>(size);
  return device.dev_type == "cpu" && types.at(0) == kFloat32 ? MX_SUCCESS : MX_FAIL;
}
PLAIN_OP(cube, 1, 1).setCreateOpState(makeCube, "cpu");
PLAIN_OP(live_states, 1, 1).setForward([](const Attrs&, Tensors*, Tensors* out, const OpResource&) {
  floats(out, 0)[0] = liveStates;
  return MX_SUCCESS;
}, "cpu");

// tally(x, total) adds x to total in place, and returns the new total.

PLAIN_OP(tally, 2, 1)
    .setMutateInputs([](const Attrs&, Codes* mutated) { return mutated->push_back(1), MX_SUCCESS; })
    .setForward([](const Attrs&, Tensors* in, Tensors* out, const OpResource&) {
      for (int k = 0; k < in->at(0).size(); k++) floats(out, 0)[k] = floats(in, 1)[k] += floats(in, 0)[k];
      return MX_SUCCESS;
    }, "cpu");

// noise adds a draw from a different engine to each element.

PLAIN_OP(noise, 1, 1).setForward([](const Attrs&, Tensors* in, Tensors* out, const OpResource& res) {
  for (int k = 0; k < in->at(0).size(); k++)
    floats(out, 0)[k] = floats(in, 0)[k] + res.get_cpu_rand_states()[k * 341 % 1024]() % 10000;
  return MX_SUCCESS;
}, "cpu");

// twice doubles an array of any storage type. Given a gradient first, it is its own backward.

MXReturnValue twice(const Attrs&, Tensors* in, Tensors* out, const OpResource& res) {
  MXTensor &x = in->at(0), &y = out->at(0);
  if (x.stype != y.stype) return MX_FAIL;
  float *from = x.data<float>(), *to = y.data<float>();
  int64_t size = x.size();
  if (x.stype != kDefaultStorage) {
    MXSparse *a = x.data<MXSparse>(), *b = y.data<MXSparse>();
    int rows = x.stype == kCSRStorage ? a->indptr_len : 0;
    res.alloc_sparse(b, 0, a->indices_len, rows);
    std::copy_n(a->indices, a->indices_len, b->indices);
    std::copy_n(a->indptr, rows, b->indptr);
    from = static_cast<float*>(a->data), to = static_cast<float*>(b->data), size = a->data_len;
  }
  for (int64_t k = 0; k < size; k++) to[k] = 2 * from[k];
  return MX_SUCCESS;
}
PLAIN_OP(twice, 1, 1).setInferSType(sameCode).setForward(twice, "cpu").setBackward(twice, "cpu");
PLAIN_OP(twice_csr, 1, 1).setForward(twice, "cpu").setInferSType([](const Attrs&, Codes* in, Codes* out) {
  out->at(0) = kCSRStorage;
  return in->at(0) == kCSRStorage ? MX_SUCCESS : MX_FAIL;
});

// spell gives the bytes of its attribute `what`, whatever the dtype of its `count` inputs.

REGISTER_OP(spell)
    .setParseAttrs([](const Attrs& attrs, int* inputs, int* outputs) {
      *inputs = std::stoi(get(attrs, "count", "1")), *outputs = 1;
      return MX_SUCCESS;
    })
    .setInferType([](const Attrs&, Codes*, Codes* out) { return out->at(0) = kUint8, MX_SUCCESS; })
    .setInferShape([](const Attrs& attrs, Shapes*, Shapes* out) {
      out->at(0) = {unsigned(get(attrs, "what").size())};
      return MX_SUCCESS;
    })
    .setForward([](const Attrs& attrs, Tensors*, Tensors* out, const OpResource&) {
      memcpy(out->at(0).data<char>(), attrs.at("what").data(), out->at(0).size());
      return MX_SUCCESS;
    }, "cpu");

PLAIN_OP(fail, 1, 1).setForward([](const Attrs& attrs, Tensors*, Tensors*, const OpResource&) {
  if (get(attrs, "how") == "exception") throw std::runtime_error("thrown on purpose");
  if (get(attrs, "how") == "number") throw 7;
  MX_ERROR_MSG << "failed with " << get(attrs, "how");
  return MX_FAIL;
}, "cpu");

// A subgraph op that interprets its body, and adds the first element of each extra input.

static bool interprets(const std::string& op) {
  static std::set<std::string> ops = {"exp", "sqrt", "elemwise_add", "_npi_exp", "_npi_add"};
  return ops.count(op);
}
struct Interpreter : CustomStatefulOp {
  std::unique_ptr<Graph> body;
  explicit Interpreter(const std::string& json) : body(Graph::fromString(json)) {}
  MXReturnValue Forward(Tensors* in, Tensors* out, const OpResource&) override {
    for (int64_t k = 0; k < in->at(0).size(); k++) {
      std::map<Node*, float> values;
      size_t used = 0;
      for (size_t n = 0; n < body->size(); n++) {
        Node* node = body->getNode(n);
        float x = node->op == "null" ? floats(in, used++)[k] : values[node->inputs[0].node];
        if (node->inputs.size() == 2) x += values[node->inputs[1].node];
        else if (node->op != "null") x = node->op == "sqrt" ? std::sqrt(x) : std::exp(x);
        values[node] = x;
      }
      float extra = 0;
      while (used < in->size()) extra += floats(in, used++)[0];
      for (size_t n = 0; n < out->size(); n++) floats(out, n)[k] = values[body->outputs[n].node] + extra;
    }
    return MX_SUCCESS;
  }
};
REGISTER_OP(_interpreter).setIsSubgraphOp().setCreateOpState(
    [](const Attrs& attrs, const MXContext&, const Shapes&, const Codes, CustomStatefulOp** state) {
      *state = CustomStatefulOp::create<Interpreter>(attrs.at(MX_STR_SUBGRAPH_SYM_JSON));
      return MX_SUCCESS;
    }, "cpu");

// Partitioners. With `apart`, each kind of op gets its own label.

MXReturnValue label(const Graph* graph, Codes* labels, const Attrs& options) {
  if (options.count("throw")) throw std::logic_error("no labels today");
  for (size_t n = 0; n < graph->size(); n++) {
    const Node* node = graph->getNode(n);
    bool typed = !options.count("float_only") || get(node->attrs, MX_STR_DTYPE) == "[0]";
    if (interprets(node->op) && typed) labels->at(n) = options.count("apart") ? node->op.size() : -1;
  }
  return MX_SUCCESS;
}
MXReturnValue review(const Graph* body, int number, bool* accept, const Attrs& options, Attrs* attrs) {
  *accept = get(options, "reject") != std::to_string(number);
  std::string& seen = (*attrs)["first_values"];
  for (Node* input : body->inputs)
    seen += input->tensor ? std::to_string(input->tensor->data<float>()[0]) + ";" : "none;";
  return MX_SUCCESS;
}
struct Selector : CustomOpSelector {
  const Graph* graph;
  std::string dropped;
  bool Select(int n) override { return interprets(graph->getNode(n)->op); }
  bool SelectInput(int, int n) override { return Select(n); }
  bool SelectOutput(int, int n) override { return Select(n); }
  void Filter(const Codes& candidates, Codes* keep) override {
    for (int n : candidates)
      if (graph->getNode(n)->name != dropped) keep->push_back(n);
  }
};
MXReturnValue makeSelector(const Graph* graph, CustomOpSelector** made, const Attrs& options) {
  Selector* selector = new Selector;
  selector->graph = graph, selector->dropped = get(options, "drop");
  *made = selector;
  return MX_SUCCESS;
}
REGISTER_PARTITIONER(by_label)
    .addStrategy("labels", "_interpreter").setSupportedOps("labels", label).setReviewSubgraph("labels", review);
REGISTER_PARTITIONER(by_selector)
    .addStrategy("grow", "_interpreter").setCreateSelector("grow", makeSelector).setReviewSubgraph("grow", review);

// Passes. `offset` gives each subgraph op an extra input; `count` feeds the output to `tally`.

static void connect(Node* from, int entry, Node* to) {
  from->outputs.push_back({to, int(to->inputs.size())});
  to->inputs.push_back({from, entry});
}
REGISTER_PASS(offset).setBody([](Graph* graph, const Attrs& options) {
  Node* offset = graph->addNode("offset", "null");
  offset->alloc_arg({1}, MXContext::CPU(0), kFloat32);
  offset->tensor->data<float>()[0] = std::stof(get(options, "by"));
  for (size_t n = 0; n < graph->size(); n++)
    if (graph->getNode(n)->op == "_interpreter") {
      connect(offset, 0, graph->getNode(n));
      graph->getNode(n)->attrs[MX_STR_EXTRA_INPUTS] = "1";
    }
  return MX_SUCCESS;
});
REGISTER_PASS(count).setBody([](Graph* graph, const Attrs&) {
  Node *total = graph->addNode("total", "null"), *tally = graph->addNode("counted", "tally");
  total->alloc_aux(graph->inputs.at(0)->tensor->shape, MXContext::CPU(0), kFloat32);
  std::fill_n(total->tensor->data<float>(), total->tensor->size(), 100.0f);
  connect(graph->outputs[0].node, graph->outputs[0].entry, tally);
  connect(total, 0, tally);
  graph->outputs[0] = {tally, 0};
  return MX_SUCCESS;
});

// This one sets only the nodes' inputs, so the library writes them out of order.
REGISTER_PASS(careless).setBody([](Graph* graph, const Attrs&) {
  Node* doubled = graph->addNode("doubled", "twice");
  doubled->inputs.push_back(graph->outputs[1]);
  graph->outputs[1] = {doubled, 0};
  return MX_SUCCESS;
});

MXReturnValue initialize(int version) {
  std::string flaw = getenv("LIBRARY_FLAW") ? getenv("LIBRARY_FLAW") : "";
  if (flaw == "incomplete") Registry<CustomOp>::get()->add("unfinished").setParseAttrs(arity<1, 1>);
  if (flaw == "throws") throw std::runtime_error("cannot start");
  if (flaw != "refuses") return MX_SUCCESS;
  MX_ERROR_MSG << "version " << version << " will not do";
  return MX_FAIL;
}
