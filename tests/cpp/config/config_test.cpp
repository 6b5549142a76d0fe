#include "config/config.h"

#include <csignal>

#include "shardkeep/plugin.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class ConfigFile : public InDirectory {
 protected:
  Config read(const std::string& text) {
    files.remove(root / "run.toml");
    write_whole_file(files, root / "run.toml", text);
    return read_config_file(files, root / "run.toml");
  }

  std::string refusal(const std::string& text) {
    return message_of([&] { read(text); });
  }
};

TEST_F(ConfigFile, AnEmptyOneGivesTheDefaults) {
  const Config config = read("");
  EXPECT_EQ(config.strategy, "auto");
  EXPECT_EQ(config.checkpoint_dir, absolute_path("checkpoints"));
  EXPECT_EQ(config.retention.newest, 0);
  EXPECT_FALSE(config.lazy);
  EXPECT_EQ(config.timeout_seconds, 120);
}

TEST_F(ConfigFile, HasEveryKeyAsWindowsSavesIt) {
  const Config config = read(
      "\xEF\xBB\xBF[strategy]\r\nname = 'Full-Shard'\r\nplugin_dirs = ['a', '/b/']\r\n"
      "[checkpoint]\r\ndir = 'my runs/../x'\r\nkeep = 3.0\r\nsnapshot = 'LAZY'\r\npool_mib = 64\r\n"
      "[control]\r\ntimeout = 0.5");
  EXPECT_EQ(config.strategy, "full_shard");
  EXPECT_THAT(config.plugin_dirs, ElementsAre(root / "a", Path("/b")));
  EXPECT_EQ(config.checkpoint_dir, root / "x");
  EXPECT_EQ(config.retention.newest, 3);
  EXPECT_TRUE(config.lazy);
  EXPECT_EQ(config.pool_mib, 64);
  EXPECT_EQ(config.timeout_seconds, 0.5);
}

TEST_F(ConfigFile, OptionsKeepTheirTypes) {
  const Config config =
      read("strategy = {name = 'x', options = {a = true, b = 2, c = 0.5, d = 'y', e = [1]}}");
  ASSERT_EQ(config.options.size(), 5);
  EXPECT_EQ(config.options[0].type, SK_OPTION_BOOLEAN);
  EXPECT_EQ(config.options[1].integer, 2);
  EXPECT_EQ(config.options[2].real, 0.5);
  EXPECT_EQ(config.options[3].text, "y");
  EXPECT_EQ(config.options[4].type, SK_OPTION_JSON);
}

TEST_F(ConfigFile, RefusesWhatItWouldHaveToGuessAt) {
  EXPECT_THAT(refusal("checkpoint.keep = true"), HasSubstr("not true"));
  EXPECT_THAT(refusal("checkpoint.keep = 2.5"), HasSubstr("not 2.5"));
  EXPECT_THAT(refusal("checkpoint.keep = '3'"), HasSubstr("not '3'"));
  EXPECT_THAT(refusal("checkpoint.pool_mib = 1"), HasSubstr("from 4"));
  EXPECT_THAT(refusal("checkpoint.dir = ''"), HasSubstr("a string with some text"));
  EXPECT_THAT(refusal(R"(checkpoint.dir = "runs\new")"), HasSubstr("separate folders with /"));
  EXPECT_THAT(refusal("control.timeout = nan"), HasSubstr("above 0"));
  EXPECT_THAT(refusal("strategy.plugin_dirs = [1]"), HasSubstr("each of strategy.plugin_dirs"));
  EXPECT_THAT(refusal("[control]\n[control]"), HasSubstr("line 2: not valid TOML"));
  EXPECT_THAT(refusal(std::string(2 << 20, '#')), HasSubstr("the limit is 1048576"));
}

TEST_F(ConfigFile, SignalsAreTakenAsPeopleWriteThem) {
  const auto signals = [&](const std::string& value) {
    return read("checkpoint.save_on_signal = " + value).automatic.signals;
  };
  EXPECT_THAT(signals("true"), ElementsAre(SIGUSR1, SIGTERM));
  EXPECT_THAT(signals("['SIGTERM', 'usr1', 'Term']"), ElementsAre(SIGUSR1, SIGTERM));
  EXPECT_THAT(signals("'sigusr2'"), ElementsAre(SIGUSR2));
  EXPECT_THAT(signals("false"), IsEmpty());
  for (const char* value : {"'SIGKILL'", "15", "'true'"}) {
    EXPECT_THAT(message_of([&] { signals(value); }), HasSubstr("names among SIGTERM"));
  }
}

TEST_F(ConfigFile, TheBestNeedAMetricAndItsDirection) {
  EXPECT_THAT(refusal("checkpoint = {keep_best = 1, metric = 'loss'}"), HasSubstr("go together"));
  EXPECT_THAT(refusal("checkpoint = {metric = 'loss', best = 'min'}"), HasSubstr("go together"));
  EXPECT_TRUE(read("checkpoint = {keep_best = 1, metric = 'F1', best = 'Highest'}")
                  .retention.higher_is_better);
}

}  // namespace
}  // namespace shardkeep
