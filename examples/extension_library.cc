// A binary extension with one operator, softshrink. extension_library.py builds and loads it.

#include <algorithm>
#include <cmath>

#include "lib_api.h"

using namespace mxnet::ext;
using Attrs = std::unordered_map<std::string, std::string>;
using Tensors = std::vector<MXTensor>;
using Shapes = std::vector<std::vector<unsigned>>;

MXReturnValue parse(const Attrs&, int* inputs, int* outputs) {
  *inputs = *outputs = 1;
  return MX_SUCCESS;
}

MXReturnValue inferType(const Attrs&, std::vector<int>* in, std::vector<int>* out) {
  if (in->at(0) != kFloat32) {
    MX_ERROR_MSG << "softshrink takes float32";
    return MX_FAIL;
  }
  out->at(0) = kFloat32;
  return MX_SUCCESS;
}

MXReturnValue inferShape(const Attrs&, Shapes* in, Shapes* out) {
  out->at(0) = in->at(0);
  return MX_SUCCESS;
}

// Moves each element toward zero by `amount`.
class SoftShrink : public CustomStatefulOp {
 public:
  explicit SoftShrink(float amount) : amount(amount) {}

  MXReturnValue Forward(Tensors* in, Tensors* out, const OpResource&) override {
    float *x = in->at(0).data<float>(), *y = out->at(0).data<float>();
    for (int64_t k = 0, size = in->at(0).size(); k < size; k++)
      y[k] = std::copysign(std::max(std::fabs(x[k]) - amount, 0.0f), x[k]);
    return MX_SUCCESS;
  }

  // The inputs are the output's gradient, the input and the output.
  MXReturnValue Backward(Tensors* in, Tensors* out, const OpResource&) override {
    float *g = in->at(0).data<float>(), *x = in->at(1).data<float>();
    for (int64_t k = 0, size = in->at(0).size(); k < size; k++)
      out->at(0).data<float>()[k] = std::fabs(x[k]) > amount ? g[k] : 0;
    return MX_SUCCESS;
  }

 private:
  float amount;
};

MXReturnValue create(const Attrs& attrs, const MXContext&, const Shapes&, const std::vector<int>,
                     CustomStatefulOp** state) {
  *state = new SoftShrink(attrs.count("amount") ? std::stof(attrs.at("amount")) : 0.5f);
  return MX_SUCCESS;
}

REGISTER_OP(softshrink)
    .setParseAttrs(parse)
    .setInferType(inferType)
    .setInferShape(inferShape)
    .setCreateOpState(create, "cpu");

MXReturnValue initialize(int) { return MX_SUCCESS; }
