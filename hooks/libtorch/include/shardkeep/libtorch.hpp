// All of the adapter for libtorch's C++ frontend.
#pragma once

#include "shardkeep/libtorch/declare.hpp"
#include "shardkeep/libtorch/gradients.hpp"
#include "shardkeep/libtorch/keeper.hpp"
#include "shardkeep/libtorch/unit.hpp"
