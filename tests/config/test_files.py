import pytest

from exarl_lite import UsageError
from exarl_lite.config.files import read_config

CLEAN = '{\n"agent": "PPO",\n"dense": [8, 8]\n}'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16-be"),
        b"{agent: 'PPO', dense: [8, 8]}",
        b'{"agent": "PPO", "dense": [8, 8]}' + b"// [{\n" * 1000,
        b'// mine\n{"agent": "PPO", /* small */ "dense": [8, 8,],}',
    ],
    ids=range(7),
)
def test_a_file_opens_as_editors_save_it(tmp_path, content):
    (tmp_path / "c.json").write_bytes(content)
    assert read_config(tmp_path / "c.json") == {"agent": "PPO", "dense": [8, 8]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"agent": "PPO"\n"gamma": 1}', r"c\.json is not valid JSON: line 3.*column 1"),
        (b'{"gamma": 1, "gamma": 0}', 'Duplicate key "gamma"'),
        (b"[1]", "must hold a JSON object"),
        (b"", "it is empty"),
        (b'{"env": "caf\xe9"}', "not UTF-8"),
        (b"[" * 5000, "nested too deeply"),
        (b'{"a": ' * 33 + b"1" + b"}" * 33, "over 32 levels"),
        (b'{"a": [' + b"1, " * 300 + b"\n ?]}", "line 2.*column 2"),
        (b'{"a": [1,,]}', "line 1"),
        (b"{a: 1, a: 2}", 'Duplicate key "a"'),
        (b" " * (2**20 + 1), "over 1 MB"),
        (b'{"format_version": 99}', "format_version 99.*reads up to 3"),
    ],
    ids=range(12),
)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "c.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_config(tmp_path / "c.json")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"nowhere\.json"):
        read_config(tmp_path / "nowhere.json")


def test_what_looks_like_a_comment_or_a_bracket_in_a_string_stays(tmp_path):
    text = "http://a/*b*/,]" + "[" * 40
    (tmp_path / "c.json").write_text(f'{{"env": "{text}", /* \' */ }}')
    assert read_config(tmp_path / "c.json") == {"env": text}


def test_a_character_that_a_runs_config_escapes_as_a_pair_is_read_as_one(tmp_path):
    (tmp_path / "c.json").write_text(r'{"output_dir": "\ud842\udfb7"}')
    assert read_config(tmp_path / "c.json") == {"output_dir": "\U00020bb7"}
