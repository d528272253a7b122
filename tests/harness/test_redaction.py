"""What counts as a credential. All keys here are made up."""

import random
import string
import time

import pytest

from harness import redaction
from harness.paths import IMPORT_ROOT
from harness.redaction import HIDDEN
from harness.spec import yaml_text

KEY = "Made-Up-7q1z"
# In parts, so that no scanner takes this file for a leak.
TOKEN = "gh" + "p_" + "a1B2" * 9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, KEY) for name in ("api_key", "apiKey", "X-Api-Key", "token", "key", "auth")],
        *[(name, "plain") for name in ("HF_TOKEN", "ACME_KEY", "AWS_ACCESS_KEY_ID", "PGPASSWORD")],
        ("password", 123456),
        ("db_password", "correct horse"),
        ("client_secret", "abc"),
        ("AWS_SECRET_ACCESS_KEY", "/Ab3/dEf+" + "x" * 31),
        ("key", "0f" * 16),
        ("anything", TOKEN),
        ("url", "postgres://me:pw@host/db"),
        ("url", "https://me:p@ss/w@host/db"),
        ("url", f"https://{KEY}@host/repo.git"),
        ("url", f"https://host/game?level=3&access_token={KEY}"),
        ("connection", f"AccountName=a;AccountKey={KEY}==;Suffix=b"),
        ("headers", {"Authorization": "Basic bWU6cHc="}),
        ("api_keys", ["one", "two"]),
        ("args", ["--level", "3", "--password", "plain"]),
        ("change", {"key": "env.args.api_key", "from": "old", "to": "new"}),
    ],
)
def test_a_credential_is_known_by_its_name_or_its_form(name, value):
    assert redaction.is_credential(name, value)
    assert not redaction.is_credential(name, redaction.redact({name: value})[name])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_tokens", 5), ("max_tokens", "4096"), ("MAX_TOKENS", "4096"), ("tokens", 100000)],
        *[("key", each) for each in ("red", "golden_key", "WORLD.RGB", "agent_0", "goldenKey")],
        *[("token", "X"), ("pad_token", "<pad>"), ("secret", 7), ("secret_word", "pineapple")],
        *[("keys", ["left", "right"]), ("sort_key", "episode_return"), ("monkey", KEY)],
        *[("TOKENIZERS_PARALLELISM", "false"), ("RAY_AUTH_MODE", "token"), ("use_auth", True)],
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/account.json"),
        ("api_key", {"from_env": "SIMULATOR_KEY"}),
        ("set", "env.args.api_key={from_env: SIMULATOR_KEY}"),
        ("set", "env.args={api_key: {from_env: SIMULATOR_KEY}}"),
        ("pip", "git+ssh://git@host/repo.git@main"),
        ("pip", "https://me:${PIP_PASSWORD}@host/simple"),
        ("url", "http://host:8265/a@b"),
        ("digest", "0f" * 32),
        ("change", {"key": "algorithm.learning_rate", "from": 1, "to": 2}),
    ],
)
def test_a_games_keys_and_tokens_are_no_credentials(name, value):
    assert redaction.redact({name: value}) == {name: value}


@pytest.mark.parametrize("seed", range(20))
def test_a_drawn_key_is_hidden_in_every_form_of_a_command(seed):
    rng = random.Random(seed)
    key = "k9" + "".join(rng.choices(string.ascii_letters + string.digits + "+/_-", k=30))
    for words in (
        ["--set", f"env.args.api_key={key}"],
        [f"--set=env.args.token={key}"],
        ["--set", f"env.args={{size: 3, password: '{key}'}}"],
        ["--set", f'env.args={{"secret": "{key}"}}'],
        ["--set", f"sweep.parameters={{env.args.api_key: [{key}, b{key}]}}"],
        ["--set", f"env.args=[--token, {key}]"],
        ["--env-args", "--license-key", key],
        ["--results-dir", f"s3://me:{key}@bucket/runs"],
    ):
        shown = redaction.redact_command(["train", *words, "--seed", "1"])
        assert key[4:] not in " ".join(shown) and HIDDEN in " ".join(shown), words
        assert shown[-2:] == ["--seed", "1"]
        assert key[4:] not in redaction.redact_text(" ".join(words)), words


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        *[(name, "", True) for name in ("credentials.json", ".env", "id_rsa", "server.pem")],
        ("login.json", f'{{"private_key": "{KEY}"}}', True),
        ("settings.ini", "[db]\npassword = plain\n", True),
        ("token.txt", f"{KEY}\n", True),
        ("local_settings.py", f'DATABASE_PASSWORD = "{KEY}"', True),
        ("game.py", f'client = connect("{TOKEN}")', True),
        ("credentials.py", 'API_KEY = os.environ["API_KEY"]\nlogin(password=password)', False),
        ("stats.py", 'LOSS_KEY = "vf_loss"\nkey = "state_in_{}"\nGOAL_KEY = "GOAL"', False),
        ("level.yaml", "key: red\ntoken: X\nmax_tokens: 5\n", False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_is_known_by_its_name_or_its_text(tmp_path, name, text, expected, encoding):
    (tmp_path / name).write_text(text, encoding=encoding)
    assert redaction.is_credential_file(tmp_path / name) == expected


def test_nothing_that_ships_is_taken_for_a_credential():
    for path in (IMPORT_ROOT / "experiments").glob("*.*"):
        assert not redaction.is_credential_file(path), path
    released = yaml_text.read_file(IMPORT_ROOT / "tests" / "released_specs.yaml").data
    assert list(redaction.find(released)) == []


@pytest.mark.parametrize("unit", ["a", "key=", "://a:", "a.", "key: [", "-", "key='", "a=b,"])
def test_long_texts_take_no_quadratic_time(unit):
    start = time.process_time()
    redaction.redact({"key": "x " + unit * 30_000, "other": unit * 30_000})
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("/home/ann/my games/maze", ".../maze"),
        (r"C:\Users\ann\Maze.exe", ".../Maze.exe"),
        ("train --exp=/home/ann/a.yaml --env ~/b/Maze", "train --exp=.../a.yaml --env .../Maze"),
        ("No such file: '/home/ann/my maps/a.txt'.", "No such file: '.../a.txt'."),
        ("python_path:\n- /home/ann/code\n", "python_path:\n- .../code\n"),
        *[(same, same) for same in ("s3://runs/a/b", "Avatar/speed", "1 / 2", "W/W\n/ /\n")],
    ],
)
def test_what_is_shared_has_only_the_end_of_a_local_path(text, shared):
    assert redaction.for_sharing({"a": [text]}) == {"a": [shared]}


def test_a_message_hides_a_remembered_key_and_keeps_its_other_words():
    long = "Remembered-" + "x7" * 40
    redaction.remember(["--set", f"env.args={{api_key: {long}}}"])
    message = redaction.redact_message(f"api_key: unknown key. {long} or '{long[:50]}...")
    assert message == f"api_key: unknown key. {HIDDEN} or '{HIDDEN}..."
