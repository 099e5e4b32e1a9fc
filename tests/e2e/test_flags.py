"""What the program says about flags, settings and variables that are nearly right."""

import pytest
from harness import kvatlas


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (["serve", "--polcy", "default"], "--policy"),
        (["serve", "--max_body_bytes=1"], "--max-body-bytes"),
        (["serve", "--token", "t"], "--token-file"),
        (["drain", "w", "--wiat"], "--wait"),
        (["stauts"], "status"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(words, meant):
    result = kvatlas(*words)
    assert result.returncode == 2 and f"did you mean {meant}?" in result.stderr


def test_a_word_that_is_like_no_other_gets_no_suggestion():
    result = kvatlas("serve", "--nonsense")
    assert result.returncode == 2 and "did you mean" not in result.stderr and "--help" in result.stderr


def test_a_mistyped_setting_gets_a_suggestion(tmp_path):
    (tmp_path / "c.toml").write_text("max_retrys = 1")
    assert "did you mean max_retries?" in kvatlas("serve", "--config", tmp_path / "c.toml").stderr


def test_a_nearly_right_variable_gets_a_warning_without_its_value(stage):
    log = stage.serve(env={"KVATLAS_PROXY_TOKN": "s3cret", "KVATLAS_LOG_LEVEL": "debug"}).log
    assert "KVATLAS_PROXY_TOKN has no effect; did you mean KVATLAS_PROXY_TOKEN?" in log
    assert "did you mean KVATLAS_LOG?" in log and "s3cret" not in log


def test_the_variables_of_kubernetes_and_of_other_commands_get_no_warning(stage):
    environment = {"KVATLAS_WORKER": "w", "KVATLAS_HOST_CACHE_GB": "1"}
    for service in ("KVATLAS", "KVATLAS_NATS", "KVATLAS_WORKERS"):
        for name in ("PORT", "PORT_80_TCP"):
            environment[f"{service}_{name}"] = "tcp://127.0.0.1:80"
        for name in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_80_TCP_ADDR", "PORT_80_TCP_PORT"):
            environment[f"{service}_{name}"] = "80"
    assert "warn" not in stage.serve(env=environment).log


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GB", 2 * 10**9), ("1.5GiB", 3 << 29), ("512Mi", 512 << 20), ("64 mb", 64 * 10**6), ("5000000", 5 * 10**6)],
)
def test_sizes_are_understood(stage, text, size):
    assert stage.serve("--max-index-bytes", text).get("/status").json["max_index_bytes"] == size


@pytest.mark.parametrize("text", ["GB", "1.5", "-1GB", "5m", "1.2.3GB", "1e3", "2GBB", "99999999TB"])
def test_what_is_no_size_is_refused(text):
    result = kvatlas("serve", f"--max-index-bytes={text}")
    assert result.returncode == 2 and "--max-index-bytes" in result.stderr
