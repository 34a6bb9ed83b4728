"""Behaviour specific to the server store: keys, protocols, strict mode, corruption and outages."""

import base64
import hmac
import json
import os
import signal
import subprocess

import numpy as np
import pytest

from bank.corruption import send_collection_request
from bank.synthetic import (
    add_cases,
    assert_same_content,
    make_case_content,
    make_content,
    make_random_vectors,
    publish_content,
    read_verified_cases,
    search_brute_force,
)
from easylens.bank.bank import Bank
from easylens.bank.schema import FORMAT, Points
from easylens.bank.server.connection import Connection
from easylens.bank.server.remote import build_point_ids
from easylens.bank.server.transport import GrpcTransport, RestTransport
from easylens.errors import BankError, BankUnavailableError
from easylens_indexer.versions.maintenance import prune, verify
from easylens_migrations import open_or_create_bank
from qdrant_server import Server, send_request, server_bank, start_cluster, wait_until  # noqa: F401

STRICT_MODE = {
    "enabled": True,
    "unindexed_filtering_retrieve": False,
    "unindexed_filtering_update": False,
    "search_allow_exact": False,
    "max_query_limit": 50,
    "max_timeout": 10,
    "search_max_batchsize": 20,
    "upsert_max_batchsize": 100,
    "filter_max_conditions": 4,
    "max_payload_index_count": 2,
}
API_KEYS = {"api_key": "key-for-writing", "read_only_api_key": "key-for-reading"}


@pytest.fixture(params=[GrpcTransport, RestTransport])
def transport(request, monkeypatch):
    if request.param is RestTransport:
        monkeypatch.setenv("EASYLENS_GRPC_PORT", "0")
    return request.param


def test_corrupt_points_are_reported_and_never_returned(server_bank, transport):  # noqa: F811
    url, name = server_bank.rsplit("/", 1)
    with open_or_create_bank(server_bank) as bank:
        add_cases(bank, 1, 2, 3)
        snapshot = bank.open_snapshot()
        index = snapshot.open_index("support")
        part = snapshot.manifest.part_names[snapshot.manifest.tables["support"].vectors_digest]
        first, second, third, extra = build_point_ids(part, range(4))

        def corrupt_and_verify(method, path, body):
            send_request(url, method, f"collections/{name}.vectors-8/points{path}?wait=true", body)
            return " ".join(verify(bank))

        assert "1 with a damaged payload" in corrupt_and_verify(
            "POST", "/payload", {"points": [first], "payload": {"among": "x"}}
        )
        with pytest.raises(BankError, match="wrong number of points"):
            index.find_nearest(np.ones((1, 8)), 1, np.array([1]))

        assert "match its digest" in corrupt_and_verify(
            "PUT", "/vectors", {"points": [{"id": second, "vector": [0] * 8}]}
        )
        with pytest.raises(BankError, match="digest"):
            snapshot.read_points("support")

        assert "1 extra" in corrupt_and_verify(
            "PUT", "", {"points": [{"id": extra, "vector": [9] * 8, "payload": {"part": part}}]}
        )
        with pytest.raises(BankError, match="extra points"):
            index.find_nearest(np.ones((1, 8)), 1)

        assert "1 missing" in corrupt_and_verify("POST", "/delete", {"points": [third, extra]})
        with pytest.raises(BankError, match="missing points"):
            index.get_vectors(np.array([2]))
        with Bank.open(server_bank) as reopened, pytest.raises(BankError, match="2 points, expected 3"):
            reopened.open_snapshot().open_index("support")

        assert "Extra: point 7" in corrupt_and_verify("PUT", "", {"points": [{"id": 7, "vector": [1] * 8}]})


@pytest.mark.parametrize("zeroed_rows", [range(600), [599]], ids=["all", "one"])
def test_find_nearest_detects_overwritten_vectors(server_bank, zeroed_rows):  # noqa: F811
    vectors = make_random_vectors(600, 64)
    with open_or_create_bank(server_bank) as bank:
        snapshot = publish_content(bank, make_content(points={"lesions": Points(vectors, {})}))
        index = snapshot.open_index("lesions")
        part = snapshot.manifest.part_names[snapshot.manifest.tables["lesions"].vectors_digest]
        changed = [{"id": point_id, "vector": [0] * 64} for point_id in build_point_ids(part, zeroed_rows)]
        send_collection_request(bank, "PUT", "vectors-64/points/vectors?wait=true", {"points": changed})
        with Bank.open(server_bank) as reopened, pytest.raises(BankError, match="digest"):
            reopened.open_snapshot().open_index("lesions")
        with pytest.raises(BankError, match="changed since it was opened"):
            for _ in range(1 if len(zeroed_rows) > 1 else 5):
                index.find_nearest(vectors[:1], 3)
        for read in (lambda: index.find_nearest(vectors[:1], 3), lambda: index.get_vectors([599])):
            with pytest.raises(BankError, match="changed since it was opened"):
                read()


def test_find_quorum_entry_corrects_stale_or_early_hint(server_bank):  # noqa: F811
    with open_or_create_bank(server_bank) as bank:
        for entry in range(FORMAT + 1, 11):
            assert bank.store.append_entry(entry, b"%d" % entry)
        assert {bank.store._find_quorum_entry(hint) for hint in (0, 3, 10, 11, 18)} == {(10, b"10")}
        with pytest.raises(BankUnavailableError, match="don't agree"):
            bank.store._find_quorum_entry(19)


def test_strict_mode_does_not_change_results(tmp_path, transport):
    rng = np.random.default_rng(0)
    points = Points(rng.integers(-1, 2, (400, 4)).astype(np.float32), {"patch": np.arange(400) % 5}, "patch")
    queries = rng.integers(-2, 3, (25, 4)).astype(np.float32)
    filter_values = np.arange(25) % 6
    strict = {"collection": {"strict_mode": STRICT_MODE}}
    with Server(tmp_path, storage=strict) as server, open_or_create_bank(f"{server.url}/lung") as bank:
        add_cases(bank, 1)
        index = publish_content(bank, make_content(points={"points": points})).open_index("points")
        assert isinstance(bank.store.transport, transport)
        assert send_request(server.url, "GET", "collections/lung.vectors-4")["config"]["strict_mode_config"]["enabled"]
        for search in [(3, None), (64, filter_values)]:
            np.testing.assert_array_equal(
                index.find_nearest(queries, *search), search_brute_force(points, queries, *search)
            )
        assert prune(bank, keep=0, grace=0).parts == 7
        assert verify(bank) == []


def test_api_keys_control_read_and_write_access(tmp_path, monkeypatch):
    with Server(tmp_path, service=API_KEYS) as server:
        location = f"{server.url}/lung"
        monkeypatch.setenv("QDRANT_API_KEY", API_KEYS["api_key"])
        with open_or_create_bank(location) as bank:
            add_cases(bank, 1)

        monkeypatch.setenv("QDRANT_API_KEY", API_KEYS["read_only_api_key"])
        with Bank.open(location) as bank:
            assert read_verified_cases(bank.open_snapshot()) == [1]
            assert verify(bank) == []
            assert type(bank.store.transport) is GrpcTransport
            for write in (lambda: add_cases(bank, 2), lambda: open_or_create_bank(f"{server.url}/liver")):
                with pytest.raises(BankError, match="needs the write key"):
                    write()

        for key, message in [("key-mistyped", "rejected QDRANT_API_KEY"), ("", "needs a key")]:
            monkeypatch.setenv("QDRANT_API_KEY", key)
            with pytest.raises(BankError, match=message) as raised:
                Bank.open(location)
            assert "key-" not in str(raised.value)


def build_jwt(**claims):
    def encode_base64(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    signed = b".".join(encode_base64(json.dumps(item).encode()) for item in ({"alg": "HS256", "typ": "JWT"}, claims))
    return (signed + b"." + encode_base64(hmac.digest(API_KEYS["api_key"].encode(), signed, "sha256"))).decode()


def test_scoped_and_expired_tokens_give_specific_errors(tmp_path, monkeypatch):
    def build_read_token(*kinds):
        return build_jwt(access=[{"collection": f"lung.{kind}", "access": "r"} for kind in kinds])

    with Server(tmp_path, service=API_KEYS | {"jwt_rbac": True}) as server:
        monkeypatch.setenv("QDRANT_API_KEY", API_KEYS["api_key"])
        with open_or_create_bank(location := f"{server.url}/lung") as bank:
            add_cases(bank, 1)

        monkeypatch.setenv("QDRANT_API_KEY", build_read_token("log", "blobs", "vectors-8"))
        with Bank.open(location) as bank:
            assert read_verified_cases(bank.open_snapshot()) == [1]
            with pytest.raises(BankError, match="needs the write key"):
                add_cases(bank, 2)

        for key, kind, message in [
            (
                build_read_token("log"),
                BankError,
                r"needs the collections lung\.log, lung\.blobs and every lung\.vectors-",
            ),
            (build_jwt(exp=1), BankUnavailableError, "QDRANT_API_KEY has expired"),
            (build_jwt(exp=2**40)[:-8] + "A" * 8, BankError, "rejected QDRANT_API_KEY"),
        ]:
            monkeypatch.setenv("QDRANT_API_KEY", key)
            with pytest.raises(BankError, match=message) as raised:
                Bank.open(location)
            assert raised.type is kind


@pytest.mark.slow
def test_tls_requires_trusted_ca_file(tmp_path, monkeypatch, transport):
    certificate = str(tmp_path / "certificate.pem")
    key = str(tmp_path / "key.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    monkeypatch.setenv("QDRANT_API_KEY", API_KEYS["api_key"])
    tls = {"cert": certificate, "key": key, "ca_cert": certificate}
    with Server(tmp_path, service=API_KEYS | {"enable_tls": True}, tls=tls) as server:
        with pytest.raises(BankError, match="EASYLENS_CA_FILE"):
            open_or_create_bank(f"{server.url}/lung")
        monkeypatch.setenv("EASYLENS_CA_FILE", certificate)
        with open_or_create_bank(f"{server.url}/lung") as bank:
            add_cases(bank, 1)
            assert read_verified_cases(bank.open_snapshot()) == [1]
            assert type(bank.store.transport) is transport


@pytest.mark.slow
def test_choose_transport_uses_rest_when_grpc_is_closed_or_another_server(tmp_path, monkeypatch):
    with Server(tmp_path / "a", service={"grpc_port": None}) as server, Server(tmp_path / "b") as other:
        for case, port in enumerate([server.port + 1, other.port + 1]):
            monkeypatch.setenv("EASYLENS_GRPC_PORT", str(port))
            with open_or_create_bank(f"{server.url}/lung") as bank:
                add_cases(bank, case)
                assert read_verified_cases(bank.open_snapshot())[-1] == case
                assert type(bank.store.transport) is RestTransport


@pytest.mark.slow
def test_outage_raises_unavailable_error_and_recovers(tmp_path, monkeypatch, transport):
    with Server(tmp_path) as server:
        with open_or_create_bank(f"{server.url}/lung") as bank:
            add_cases(bank, 1)
        monkeypatch.setenv("EASYLENS_TIMEOUT", "2")
        with Bank.open(f"{server.url}/lung") as bank:
            index = bank.open_snapshot().open_index("support")
            for cause_outage in (lambda: os.kill(server.process.pid, signal.SIGSTOP), server.kill):
                cause_outage()
                for read in (bank.read_state, lambda: index.find_nearest(np.ones((1, 8)), 1)):
                    with pytest.raises(BankUnavailableError, match=f"{server.url} is unavailable"):
                        read()
            server.start()
            assert index.find_nearest(np.ones((1, 8)), 1).rows.tolist() == [[0]]


@pytest.mark.slow
def test_publish_version_is_atomic_when_server_is_killed_at_any_step(tmp_path, monkeypatch):
    check_write_completed = Connection.check_write_completed
    writes = []

    def kill_server_at_step(connection, completed):
        writes.append(completed)
        if len(writes) == step:
            server.kill()
        check_write_completed(connection, completed)

    with Server(tmp_path) as server, open_or_create_bank(f"{server.url}/lung") as bank:
        add_cases(bank, 0)
        for step in range(1, 6):  # the case manifest, the columns, the vectors, the manifest, the log entry
            writes.clear()
            with monkeypatch.context() as patch, pytest.raises(BankUnavailableError):
                patch.setattr(Connection, "check_write_completed", kill_server_at_step)
                add_cases(bank, step)
            server.start()
            assert read_verified_cases(bank.open_snapshot()) == list(range(step + (step == 5)))
            assert verify(bank) == []
            add_cases(bank, step)
        assert_same_content(bank.open_snapshot().read_content(), make_case_content(range(6)))
        assert prune(bank, keep=9, grace=0).parts == 1 + 2 + 3 + 4


@pytest.mark.slow
def test_readers_continue_with_any_one_of_three_nodes_stopped(tmp_path):
    def try_write(write):
        try:
            return write() or True
        except BankUnavailableError:
            return False

    def are_replicas_active():
        return all(
            [shard["state"] for shard in info["local_shards"] + info["remote_shards"]] == ["Active"] * 3
            for node in nodes
            for item in send_request(node.url, "GET", "collections")["collections"]
            for info in [send_request(node.url, "GET", f"collections/{item['name']}/cluster")]
        )

    with start_cluster(tmp_path) as nodes:
        banks = [open_or_create_bank(f"{node.url}/lung") for node in nodes]
        for case, bank in enumerate(banks):
            add_cases(bank, case)
        cases, written = [0, 1, 2], []
        for stopped_index, node in enumerate(nodes):
            wait_until(are_replicas_active, "three active replicas")
            live_banks = banks[:stopped_index] + banks[stopped_index + 1 :]
            node.kill()
            assert [read_verified_cases(bank.open_snapshot()) for bank in live_banks] == [cases] * 2

            def write(bank=live_banks[0], case=3 + stopped_index):
                return add_cases(bank, case)

            written.append(bool(try_write(write) or try_write(write)))
            assert read_verified_cases(live_banks[1].open_snapshot()) == (
                [*cases, 3 + stopped_index] if written[-1] else cases
            )
            node.start()
            wait_until(are_replicas_active, "three active replicas")
            write()
            cases.append(3 + stopped_index)
            assert [read_verified_cases(bank.open_snapshot()) for bank in banks] == [cases] * 3
        assert sorted(written) == [False, True, True]  # one node orders the commits
        assert [verify(bank) for bank in banks] == [[]] * 3
        for bank in banks:
            bank.close()


@pytest.mark.slow
@pytest.mark.parametrize("strict", [None, STRICT_MODE], ids=["plain", "strict"])
def test_find_nearest_is_exact_at_medgemma_scale(tmp_path, strict):
    patches, width = 4096, 1152
    normal = Points(make_random_vectors(16 * patches, width), {"patch": np.arange(16 * patches) // 16}, "patch")
    queries = make_random_vectors(patches, width, seed=1)
    filter_values = np.arange(patches)
    with Server(tmp_path, storage={"collection": {"strict_mode": strict}}) as server:
        with open_or_create_bank(f"{server.url}/lung") as bank:
            publish_content(bank, make_content(points={"normal": normal}))
        with Bank.open(f"{server.url}/lung") as bank:
            neighbors = bank.open_snapshot().open_index("normal").find_nearest(queries, 3, filter_values)
            expected = search_brute_force(normal, queries, 3, filter_values)
            np.testing.assert_array_equal(neighbors.rows, expected.rows)
            np.testing.assert_allclose(neighbors.similarity, expected.similarity, atol=1e-3)
            assert_same_content(bank.open_snapshot().read_content(), make_content(points={"normal": normal}))


def test_collections_have_released_payload_keys(server_bank):  # noqa: F811
    expected_keys = {
        "log": {("entry", "state")},
        "blobs": {("chunks", "data", "part"), ("state",)},
        "vectors-8": {("among", "columns", "part")},
    }
    with open_or_create_bank(server_bank) as bank:
        add_cases(bank, 1)
        for collection, expected in expected_keys.items():
            points = send_collection_request(bank, "POST", f"{collection}/points/scroll", {"limit": 50})["points"]
            assert {tuple(sorted(point["payload"])) for point in points} == expected
