"""Logging in with a credentials file, to a broker that trusts an operator's keys. The keys are made for each test."""

import base64
import binascii
import json
import os
import subprocess
import time

import pytest
from harness import eventually, kvatlas
from service_api import complete, scores, warnings

TOKENS = list(range(1, 14))
UNLIMITED = {"subs": -1, "data": -1, "payload": -1}
# What comes before the 32 bytes of an Ed25519 private key in PKCS #8.
PKCS8_HEAD = bytes.fromhex("302e020100300506032b657004220420")


def openssl(*arguments):
    return subprocess.run(["openssl", *map(str, arguments)], capture_output=True, check=True).stdout


def base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def nkey(data):
    return base64.b32encode(data + binascii.crc_hqx(data, 0).to_bytes(2, "little")).rstrip(b"=").decode()


class Key:
    def __init__(self, folder, role):
        secret = os.urandom(32)
        self.role, self.file = role, folder / f"{role}-{os.urandom(4).hex()}.der"
        self.file.write_bytes(PKCS8_HEAD + secret)
        letter, seed_letter = ord(role[0].upper()) - ord("A"), ord("S") - ord("A")
        public = openssl("pkey", "-inform", "DER", "-in", self.file, "-pubout", "-outform", "DER")[-32:]
        self.public = nkey(bytes([letter << 3]) + public)
        self.seed = nkey((seed_letter << 11 | letter << 6).to_bytes(2, "big") + secret)

    def vouch_for(self, subject, **fields):
        """The JWT in which this key accepts another."""
        nats = {"type": subject.role, "version": 2} | fields
        claims = {"iat": int(time.time()), "iss": self.public, "sub": subject.public, "nats": nats}
        text = ".".join(
            base64url(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, claims)
        )
        message = self.file.with_suffix(".message")
        message.write_text(text)
        signature = openssl("pkeyutl", "-sign", "-rawin", "-keyform", "DER", "-inkey", self.file, "-in", message)
        return f"{text}.{base64url(signature)}"


class Broker:
    def __init__(self, stage):
        self.folder = stage.folder
        operator, self.account = Key(self.folder, "operator"), Key(self.folder, "account")
        account_jwt = operator.vouch_for(self.account, limits=UNLIMITED | {"conn": -1, "wildcards": True})
        config = self.folder / "nats.conf"
        config.write_text(
            f'operator: "{operator.vouch_for(operator)}"\n'
            f'resolver: MEMORY\nresolver_preload: {{"{self.account.public}": "{account_jwt}"}}\n'
        )
        self.url = stage.nats("-c", config).url

    def credentials(self, account=None):
        """A new user's file, as nsc writes it, and its secret."""
        user = Key(self.folder, "user")
        jwt = (account or self.account).vouch_for(user, **UNLIMITED)
        path = user.file.with_suffix(".creds")
        path.write_text(
            f"-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n"
            "************************* IMPORTANT *************************\n"
            "NKEY Seed printed below can be used to sign and prove identity.\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{user.seed}\n------END USER NKEY SEED------\n\n"
            "*************************************************************\n"
        )
        return path, user.seed


@pytest.fixture
def broker(stage):
    return Broker(stage)


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_publisher_and_a_service_log_in(stage, broker, start, newline):
    path, _ = broker.credentials()
    path.write_text(start + path.read_text(), newline=newline)
    service = stage.serve("--nats", broker.url, "--nats-credentials-file", path)
    environment = {"KVATLAS_NATS_CREDENTIALS_FILE": str(broker.credentials()[0])}
    complete(stage.mock_engine("w", "--nats", broker.url, "--block-size", 4, "--no-delay", env=environment), TOKENS)
    eventually(lambda: scores(service, TOKENS) == {"w": 12})


def test_a_user_of_another_account_is_refused_and_let_in_once_the_file_is_replaced(stage, broker):
    path, secret = broker.credentials(Key(stage.folder, "account"))
    service = stage.serve("--nats", broker.url, "--nats-credentials-file", path)
    eventually(lambda: "Authorization Violation" in json.dumps(warnings(service).get("broker_unreachable")))
    assert secret not in service.log + service.get("/status").body.decode()
    broker.credentials()[0].replace(path)
    eventually(lambda: "broker_unreachable" not in warnings(service))


@pytest.mark.parametrize("kept", [slice(1, 2), slice(0, 3), slice(7, None)])
def test_a_file_without_a_jwt_and_a_seed_is_named_at_once(stage, broker, kept):
    path, secret = broker.credentials()
    path.write_text("".join(path.read_text().splitlines(keepends=True)[kept]))
    flags = ["--nats", broker.url, "--nats-credentials-file", path]
    result = kvatlas("record", *flags, "--out", stage.folder / "log", "--duration", "1ms")
    assert result.returncode == 2 and f"{path} is not a NATS credentials file" in result.stderr
    assert secret not in result.stderr
