"""The troubleshooting page quotes each error and warning, and nothing that no code says."""

import ast
import re

from manual import PAGES
from native import ROOT

LITERAL = r'(?:"(?:[^"\\\n]|\\.)*"\s*)+'
# The text that follows one of these in C++ is a message.
SAYS = r"(?:SK_ERROR_\w+|SK_LOG_WARNING),\s*|warnings\.(?:push|emplace)_back\(\s*"
# These tell of a mistake in a program in C or of a malformed message, or give the details that
# follow "is damaged" or "is not a usable plugin". The command line explains its own usage.
NOT_FOR_THE_PAGE = re.compile(
    r"core/(api|base|cli/(arguments|conformance|engine_config|commands/supervise|sources/imported)|pretrained/weight"
    r"|format/(manifest|safetensors|tilings)|gate/gate|net/auth|ops/rounds/file_server|readiness/request"
    r"|reading/(checkpoint|file_index|piece_table)|state/(abi_state|conversion|index|own_replicas|state)|strategy/registry"
    r"|io/shared_library|bucket/(store_plugin|upload)|reading/fetcher|export/ordered_output"
    r"|training/(units|checked_lender)|trainer/(trainer|collectives)|coordinator/(gate_relay|routes))"
)


def joined(literal):
    return "".join(re.findall(r'"((?:[^"\\\n]|\\.)*)"', literal))


def text_in(node):
    parts = (one.value for one in ast.walk(node) if isinstance(one, ast.Constant))
    return "{}".join(part for part in parts if isinstance(part, str))


def read_sources():
    """All of the text in strings, and the messages among it."""
    texts, messages = [], []
    for file in ROOT.glob("hooks/python/shardkeep/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.append(node.value)
            says = r"(Refused|Mismatch|Config|Storage|Damaged|Rank)Error|warn(ing|ings\.append)?$"
            if isinstance(node, ast.Call) and node.args and re.search(says, ast.unparse(node.func)):
                messages.append(text_in(node.args[0]))
    for file in [*ROOT.glob("core/**/*.cpp"), *ROOT.glob("core/**/*.h")]:
        source = re.sub(r"^ *//.*|'\\?\"'", "", file.read_text(), flags=re.M)
        texts += map(joined, re.findall(LITERAL, source))
        if not NOT_FOR_THE_PAGE.match(str(file.relative_to(ROOT))):
            messages += map(
                joined, re.findall(rf"(?:{SAYS})(?:fmt::format\(\s*)?({LITERAL})", source)
            )
    return texts, [one for one in messages if len(re.findall(r"[a-z]{2,}", one)) > 3]


def test_the_page_and_the_code_agree():
    page = re.sub(r"```.*?```|`only=.*?`", "", PAGES["docs/troubleshooting.md"], flags=re.S)
    quotes = [quote.split("…") for quote in re.findall(r'"([^"\n]+)"', page)]
    texts, messages = read_sources()

    def has(text, quote):
        return all(part.strip() in text for part in quote)

    assert [quote for quote in quotes if not any(has(text, quote) for text in texts)] == []
    assert len(messages) > 250
    lacking = [one for one in messages if not any(has(one, quote) for quote in quotes)]
    assert not lacking, "\n".join(lacking)
