// torch::optim's classes, under Python's names.
#include <c10/util/Type.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "tracked/tracked_optimizer.h"

#define FIELD(name) \
  { #name, &of.name() }

namespace shardkeep::detail {
namespace {

namespace optim = torch::optim;

template <typename Options, typename State>
OptimizerFormat adam_format(const std::string& name) {
  return OptimizerFormat::of<Options, State>(
      name,
      [](Options& of) -> Fields {
        return {FIELD(lr), FIELD(betas), FIELD(eps), FIELD(weight_decay), FIELD(amsgrad)};
      },
      [](State& of) -> Fields {
        return {FIELD(step), FIELD(exp_avg), FIELD(exp_avg_sq), FIELD(max_exp_avg_sq)};
      });
}

OptimizerFormat sgd_format() {
  return OptimizerFormat::of<optim::SGDOptions, optim::SGDParamState>(
      "SGD",
      [](optim::SGDOptions& of) -> Fields {
        return {FIELD(lr), FIELD(momentum), FIELD(dampening), FIELD(weight_decay), FIELD(nesterov)};
      },
      [](optim::SGDParamState& of) -> Fields { return {FIELD(momentum_buffer)}; });
}

OptimizerFormat rmsprop_format() {
  return OptimizerFormat::of<optim::RMSpropOptions, optim::RMSpropParamState>(
      "RMSprop",
      [](optim::RMSpropOptions& of) -> Fields {
        return {FIELD(lr),           FIELD(alpha),    FIELD(eps),
                FIELD(weight_decay), FIELD(momentum), FIELD(centered)};
      },
      [](optim::RMSpropParamState& of) -> Fields {
        return {FIELD(step), FIELD(square_avg), FIELD(momentum_buffer), FIELD(grad_avg)};
      });
}

OptimizerFormat adagrad_format() {
  return OptimizerFormat::of<optim::AdagradOptions, optim::AdagradParamState>(
      "Adagrad",
      [](optim::AdagradOptions& of) -> Fields {
        return {FIELD(lr), FIELD(lr_decay), FIELD(weight_decay), FIELD(initial_accumulator_value),
                FIELD(eps)};
      },
      [](optim::AdagradParamState& of) -> Fields {
        return {FIELD(step), FIELD(sum)};
      });
}

OptimizerFormat lbfgs_format() {
  OptimizerFormat format = OptimizerFormat::of<optim::LBFGSOptions, optim::LBFGSParamState>(
      "LBFGS",
      [](optim::LBFGSOptions& of) -> Fields {
        return {FIELD(lr),
                FIELD(max_iter),
                FIELD(max_eval),
                FIELD(history_size),
                FIELD(tolerance_change),
                FIELD(tolerance_grad),
                FIELD(line_search_fn)};
      },
      [](optim::LBFGSParamState& of) -> Fields {
        return {FIELD(func_evals),    FIELD(n_iter),   FIELD(t),        FIELD(prev_loss), FIELD(d),
                FIELD(H_diag),        FIELD(old_dirs), FIELD(old_stps), FIELD(ro),        FIELD(al),
                FIELD(prev_flat_grad)};
      });
  format.is_elementwise = false;
  return format;
}

}  // namespace

OptimizerFormat stock_format(const std::string& name, const optim::Optimizer& optimizer) {
  // Not a subclass, which may have state of its own.
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::Adam)) {
    return adam_format<optim::AdamOptions, optim::AdamParamState>("Adam");
  }
  if (type == typeid(optim::AdamW)) {
    return adam_format<optim::AdamWOptions, optim::AdamWParamState>("AdamW");
  }
  if (type == typeid(optim::SGD)) return sgd_format();
  if (type == typeid(optim::RMSprop)) return rmsprop_format();
  if (type == typeid(optim::Adagrad)) return adagrad_format();
  if (type == typeid(optim::LBFGS)) return lbfgs_format();
  throw Error("'" + name + "' is a " + c10::demangle(type.name()) +
              ", whose state is not known; track it with an OptimizerFormat");
}

}  // namespace shardkeep::detail

#undef FIELD
