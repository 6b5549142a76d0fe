#include "base/temporary_names.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace shardkeep {
namespace {

std::string as_shown(const std::string& text) {
  return Error(SK_ERROR_IO, fmt::runtime(text), fmt::arg("s", "_shardkeep-0123456789abcdef"))
      .what();
}

TEST(TemporaryNames, NoErrorShowsAStagedFile) {
  EXPECT_EQ(as_shown("cannot write /my run/{s}/data0.safetensors: No space left"),
            "cannot write /my run/<temporary file>: No space left");
  EXPECT_EQ(as_shown("cannot rename /run/{s} to /run/best, or lock /run/{s}.lock"),
            "cannot rename /run/<temporary file> to /run/best, or lock /run/<temporary file>");
}

TEST(TemporaryNames, AFileOfAHookIsShownWhereItWouldHaveBeen) {
  EXPECT_EQ(as_shown("no '/run/{s}/_shardkeep-draft/best/unet/a'"), "no '/run/best/unet/a'");
  EXPECT_EQ(as_shown("no /run/best/{s}/_shardkeep-draft/best: why"), "no /run/best: why");
}

TEST(TemporaryNames, WhatAUserMayHaveToRemoveKeepsItsName) {
  for (const std::string name :
       {"_shardkeep-0123456789abcdef.old", "_shardkeep-commit.lock", "_shardkeep-"}) {
    EXPECT_EQ(as_shown("/run/" + name), "/run/" + name);
  }
}

}  // namespace
}  // namespace shardkeep
