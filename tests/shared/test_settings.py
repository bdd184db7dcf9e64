import pytest

from midspan import MidspanError
from midspan.cli.arguments import parse_arguments
from midspan.shared.config.settings import GROUPS, Settings
from midspan.shared.config.sources import check_variables, read_settings, read_settings_file
from midspan.shared.host.machine import free_memory, usable_cores


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    (file := tmp_path / "midspan.toml").write_text(
        'threads = 1\nnats-port = 1\ndtype = "float16"\nedge_layers = [2, 3]'
    )
    monkeypatch.setenv("MIDSPAN_THREADS", "2")
    monkeypatch.setenv("MIDSPAN_NATS_PORT", "2")
    settings = read_settings({"threads": "3"}, file)
    assert (settings.threads, settings.nats_port, settings.dtype, settings.edge_layers) == (3, 2, "float16", (2, 3))


def test_settings_reach_a_child_process_unchanged(monkeypatch):
    settings = Settings(edge_layers=(0, 4), unsplit=True, threads=3, link_timeout=1.5, model="./a b")
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert read_settings({}).model_dump() == settings.model_dump()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (file := tmp_path / "midspan.toml").write_bytes('model = "modèle"\r\n'.encode(encoding))
    assert read_settings({}, file).model == "modèle"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("treads = 2", "'treads'; did you mean threads"),
        ("threads = 0", "--threads cannot be 0"),
        ('edge_layers = "1"', "two numbers"),
        ('edge_layers = "-1,1"', "--edge-layers cannot be '-1'"),
        ('dtype = "int8"', "--dtype cannot be 'int8'"),
        ('otlp_endpoint = "jaeger:4318"', "http://"),
        ("step_tokens = 8\nchunk_tokens = 16", "--chunk-tokens cannot be 16: must not exceed --step-tokens, 8"),
        ("hosts = 2\nhost_index = 2", "must be less than --hosts, 2"),
        ('sites = "a,a"', "different lower-case names"),
        ('sites = "a=31"', "from 32 tokens"),
        ('data_dir = "~no-such-user/jobs"', "no such home folder"),
        ("max_running = 1\nmax-running = 1", "'max_running' twice"),
        ("[cache]\nkv_cache_tokens = 64", "a table, 'cache'; write every setting at the top level"),
        ("threads =", "cannot read the settings"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, monkeypatch, text, cause):
    monkeypatch.delenv("MIDSPAN_THREADS")
    (file := tmp_path / "midspan.toml").write_text(text)
    with pytest.raises(MidspanError, match=cause):
        read_settings({}, file)


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ("up --quantise int8", "--quantise int8; did you mean --quantize?"),
        ("up --edge_layers=2,2 --treads 2", "did you mean --edge-layers and --threads?"),
        ("up --no-prefixcache", "did you mean --no-prefix-cache?"),
        ("up --quant int8", "did you mean --quantize?"),
        ("generate Hello --temprature 0", "did you mean --temperature?"),
        ("status --quantise int8", "unrecognized arguments: --quantise int8"),
        ("status threads", "unrecognized arguments: threads"),
        ("--vers status", "unrecognized arguments: --vers"),
    ],
)
def test_a_misspelt_or_shortened_flag_is_refused_with_the_commands_nearest(capsys, words, ending):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(words.split())
    assert capsys.readouterr().err.endswith(f"{ending}\n")


def test_only_a_near_miss_of_a_setting_is_taken_for_a_misspelt_variable(monkeypatch):
    for name in ["MIDSPAN_MODEL", "midspan_threads", "MIDSPAN_CONFIG", "MIDSPAN_VERSION", "MIDSPAN_HOME", "QUANTISE"]:
        monkeypatch.setenv(name, "1")
    check_variables()
    for wrong, meant in [("MIDSPAN_MODLE", "MIDSPAN_MODEL"), ("MIDSPAN_CONFG", "MIDSPAN_CONFIG")]:
        monkeypatch.setenv(wrong, "1")
        with pytest.raises(MidspanError, match=f"{wrong} is not a setting; did you mean {meant}"):
            check_variables()


def test_every_setting_is_in_one_group():
    assert sorted(name for group in GROUPS for name in group.model_fields) == sorted(Settings.model_fields)


def test_a_files_paths_are_relative_to_it_or_to_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    (file := tmp_path / "midspan.toml").write_text('certificates = "."\ndata-dir = "~/jobs"\ncache_dir = "/cache"')
    settings = read_settings({}, file)
    assert settings.certificates == tmp_path
    assert (str(settings.data_dir), str(settings.cache_dir)) == ("/home/someone/jobs", "/cache")


def test_another_machines_file_is_read_without_this_ones_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("MIDSPAN_API_KEY", "mine")
    (file := tmp_path / "midspan.toml").write_text("tp = 2")
    assert read_settings_file(file).model_dump(exclude_unset=True) == {"tp": 2}


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000", "memory.max": "1000"}),
        (
            "2:cpu,cpuacct:/app\n1:memory:/app",
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
            },
        ),
    ],
)
def test_a_containers_limits_are_respected(tmp_path, membership, files):
    (own := tmp_path / "cgroup").write_text(membership)
    assert free_memory(tmp_path, own) > 0
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path, own), free_memory(tmp_path, own)) == (1, 0)
