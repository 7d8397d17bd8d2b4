import pytest

from runner.loggers.redaction import hide_credentials


@pytest.mark.parametrize("name", ["AWS_SESSION_TOKEN", "GITHUB_TOKEN", "AZURE_STORAGE_SAS_TOKEN", "WANDB_API_KEY"])
def test_the_value_of_a_secret_variable_is_hidden_in_a_message(monkeypatch, name):
    monkeypatch.setenv(name, "s3cr3t-value")
    monkeypatch.setenv("PAD_TOKEN", "<pad>")
    assert hide_credentials("refused s3cr3t-value at <pad>") == "refused *** at <pad>"
