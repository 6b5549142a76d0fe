// libtorch has no forward hooks, so a module that may be sharded as a unit says so by its type:
//
//   using Block = shardkeep::Unit<BlockImpl>;  // in place of TORCH_MODULE(Block)
//
// Until a keeper shards it, it is an ordinary module.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <memory>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include "shardkeep/libtorch/nested.hpp"

namespace shardkeep {
namespace detail {

class ShardedModel;

// An argument's tensors are swapped for casts and views, so it is copied. A mutable container, such
// as a cache that the forward fills, is left alone.
template <typename T, typename Bare = std::remove_cvref_t<T>>
inline constexpr bool kIsCopied = std::is_same_v<Bare, at::Tensor> ||
                                  (shows_tensors<T, false>() && !std::is_same_v<T, Bare&>);

template <typename T>
using Held = std::conditional_t<kIsCopied<T>, std::remove_cvref_t<T>, T&&>;

class UnitBase {
 public:
  explicit UnitBase(const std::type_info& type) : type_(&type) {}

  // Calls `function(arguments...)` with the unit's weights in place. For a method other than
  // forward that uses them.
  template <typename Function, typename... Arguments>
  auto run(const Function& function, Arguments&&... arguments) {
    std::tuple<Held<Arguments>...> held(std::forward<Arguments>(arguments)...);
    const auto call = [&](auto&... one) {
      Tensors inputs;
      ((kIsCopied<Arguments> ? collect(one, inputs) : void()), ...);
      enter(inputs);
      return function(static_cast<Arguments&&>(one)...);
    };
    auto result = [&] {
      try {
        return std::apply(call, held);
      } catch (...) {
        leave({});
        throw;
      }
    }();
    static_assert(shows_tensors<decltype(result), true>(),
                  "a unit must return tensors, standard containers of them, or a struct with "
                  "`auto tensors() { return std::tie(...); }`");
    Tensors outputs;
    collect(result, outputs);
    leave(outputs);
    return result;
  }

 private:
  friend class Outline;
  friend class ShardedModel;
  void enter(const Tensors& inputs);
  void leave(const Tensors& outputs);

  const std::type_info* type_;
  std::shared_ptr<ShardedModel> model_;  // if it has been chosen as a unit
  std::uint64_t number_ = 0;
};

void refuse_clone_of_slices(const torch::nn::Module& module);

// `Self` is the class that derives from this.
template <typename Impl, typename Self>
class UnitOf : public Impl, public UnitBase {
 public:
  template <typename... Arguments>
  requires std::is_constructible_v<Impl, Arguments...>
  explicit UnitOf(Arguments&&... arguments)
      : Impl(std::forward<Arguments>(arguments)...), UnitBase(typeid(Impl)) {}

  using UnitBase::run;

  // Cloneable's own would be a plain Impl, which a Sequential cannot call.
  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override {
    refuse_clone_of_slices(*this);
    std::shared_ptr<torch::nn::Module> plain = Impl::clone(device);
    if constexpr (std::is_base_of_v<torch::nn::Cloneable<Impl>, Impl>) {
      return std::make_shared<Self>(dynamic_cast<const Impl&>(*plain));
    }
    return plain;
  }

  template <typename... Arguments>
  auto run_forward(Arguments&&... arguments) {
    const auto own = [this](auto&&... one) {
      return Impl::forward(std::forward<decltype(one)>(one)...);
    };
    return run(own, std::forward<Arguments>(arguments)...);
  }
};

// For a forward that is overloaded, or a template.
template <typename Impl, typename Forward = void>
struct UnitImpl : UnitOf<Impl, UnitImpl<Impl, Forward>> {
  using UnitOf<Impl, UnitImpl>::UnitOf;

  template <typename... Arguments>
  auto forward(Arguments&&... arguments) {
    return this->run_forward(std::forward<Arguments>(arguments)...);
  }
};

// Any other keeps its signature, which Sequential needs.
template <typename Impl, typename Result, typename... Arguments>
struct UnitImpl<Impl, Result(Arguments...)> : UnitOf<Impl, UnitImpl<Impl, Result(Arguments...)>> {
  using UnitOf<Impl, UnitImpl>::UnitOf;

  Result forward(Arguments... arguments) {
    return this->run_forward(std::forward<Arguments>(arguments)...);
  }
};

template <typename Class, typename Result, typename... Arguments>
std::type_identity<Result(Arguments...)> signature_of(Result (Class::*)(Arguments...));
template <typename Class, typename Result, typename... Arguments>
std::type_identity<Result(Arguments...)> signature_of(Result (Class::*)(Arguments...) const);

template <typename Impl>
auto choose_unit(int) -> UnitImpl<Impl, typename decltype(signature_of(&Impl::forward))::type>;
template <typename Impl>
auto choose_unit(...) -> UnitImpl<Impl>;

}  // namespace detail

template <typename Impl>
class Unit : public torch::nn::ModuleHolder<decltype(detail::choose_unit<Impl>(0))> {
 public:
  using torch::nn::ModuleHolder<decltype(detail::choose_unit<Impl>(0))>::ModuleHolder;

  // Unlike ->forward(), this also fills in default arguments.
  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) {
    if constexpr (requires { this->get()->forward(std::forward<Arguments>(arguments)...); }) {
      return this->get()->forward(std::forward<Arguments>(arguments)...);
    } else {
      return this->get()->run_forward(std::forward<Arguments>(arguments)...);
    }
  }
};

}  // namespace shardkeep
