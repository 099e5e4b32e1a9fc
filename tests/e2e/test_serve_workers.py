"""Workers come from the API, from flags and from a file."""

import pytest
from fake_engine import A, local_endpoint, stored
from harness import eventually, kvatlas
from service_api import attach, await_exact, choosable, complete, register, scores, select, warnings, workers


def test_a_registration_goes_through_the_states_that_dynamos_clients_know(stage, engines):
    service = stage.serve()
    assert service.get("/workers").json == []
    engine = engines()
    engine.stop()
    body = {"instance_id": 2**64 - 1, "endpoint": engine.endpoint, "model_name": "m", "block_size": 4}
    reply = service.post("/register", body | {"additional_salt": "unused"})
    assert (reply.status, reply.json) == (201, {"status": "ok"})
    assert workers(service)[2**64 - 1]["listeners"]["0"]["status"] == "pending"

    engine.start()
    engine.await_subscriber().send(stored([1], A))
    eventually(lambda: scores(service, A) == {str(2**64 - 1): 4})
    expected = {"instance_id": 2**64 - 1, "source": "zmq", "status": "active", "routing_group": "default"}
    expected |= {"model_name": "m", "block_size": 4, "endpoints": {"0": engine.endpoint}}
    eventually(lambda: expected.items() <= service.get("/workers?model_name=m").json[0].items())

    for again in (body, body | {"url": "http://127.0.0.1:1"}):
        assert service.post("/register", again).status == 201
        assert scores(service, A) == {str(2**64 - 1): 4}
    assert service.post("/unregister", body).status == 200
    assert service.post("/query", {"model_name": "m", "token_ids": A}).status == 404
    assert service.post("/unregister", body).status == 404


def test_ids_come_back_as_they_were_given(stage):
    service = stage.serve("--model", "m", "--workers", "5=http://127.0.0.1:1,05=http://127.0.0.1:1")
    for worker in (7, "8", -3, "pod/é 1"):
        register(service, worker)
    assert set(workers(service)) == {5, "05", 7, "8", -3, "pod/é 1"}
    assert service.post("/unregister", {"instance_id": "7", "model_name": "m"}).status == 200
    assert service.delete("/workers/pod%2F%C3%A9%201").status == 200
    assert set(workers(service)) == {5, "05", "8", -3}


def test_unregistering_takes_one_rank_one_group_or_all(stage):
    service = stage.serve()
    for group, rank, model in (("default", 0, "m"), ("default", 1, "m"), ("a", 0, "m"), ("b", 0, "m"), ("a", 0, "n")):
        register(service, 1, routing_group=group, dp_rank=rank, model_name=model)
    for fields, left in (({"dp_rank": 1}, 4), ({"routing_group": "a"}, 3), ({}, 1)):
        assert service.post("/unregister", {"instance_id": 1, "model_name": "m"} | fields).status == 200
        assert len(service.get("/loads").json) == left


def test_bad_registrations_are_refused_and_change_nothing(stage):
    service = stage.serve("--models", "m,n,o", "--max-workers", 3, "--max-models", 2)
    register(service, 1, block_size=4)
    register(service, 1, model_name="n")
    for fields, status, cause in (
        ({"instance_id": None}, 400, "instance_id is missing"),
        ({"instance_id": 1.5}, 400, "a string or an integer"),
        ({"instance_id": ""}, 400, "empty"),
        ({"instance_id": "x" * 513}, 400, "512"),
        ({"block_size": 0}, 400, "block_size"),
        ({"dp_rank": -1}, 400, "dp_rank"),
        ({"engine": "other"}, 400, "sglang"),
        ({"url": "host:8000"}, 400, "http"),
        ({"endpoint": "host:5557"}, 400, "tcp://"),
        ({"endpoint": "http://127.0.0.1:1"}, 400, "as url"),
        ({"replay_endpoint": local_endpoint()}, 400, "need an endpoint"),
        ({"endpoint": f"tcp://127.0.0.1:{service.port}", "bind": True}, 409, "in use"),
        ({"block_size": 8}, 409, "registered with 4"),
        ({"model_name": "x"}, 409, "--models"),
        ({"model_name": "o"}, 409, "limit"),
    ):
        reply = service.post("/register", {"instance_id": 2, "model_name": "m"} | fields)
        assert reply.status == status and cause in reply.json["error"], reply.body
    assert len(service.get("/workers").json) == 2
    register(service, 1, block_size=8)
    register(service, 2)
    assert service.post("/register", {"instance_id": 3, "model_name": "m"}).status == 409


def test_the_selection_services_form_names_all_ranks_at_once(stage, engines):
    service = stage.serve()
    first, second = engines(rank=2), engines(rank=3)
    url = stage.mock_engine("w").url
    body = {"worker_id": 1, "model_name": "m", "endpoint": url, "data_parallel_start_rank": 2, "data_parallel_size": 2}
    body["kv_events_endpoints"] = {"2": first.endpoint, "3": second.endpoint}
    assert service.post("/workers", body).status == 201
    second.await_subscriber().send(stored([1], A))
    eventually(lambda: scores(service, A))
    choice = select(service, [*A, 1])
    assert (choice["worker_id"], choice["dp_rank"], choice["endpoint"]) == (1, 3, url)
    assert service.post("/workers", body | {"data_parallel_size": 1}).status == 201
    assert [rank["dp_rank"] for rank in workers(service)[1]["ranks"]] == [2]


def test_a_publisher_can_be_given_a_url_and_stays_out_once_unregistered(stage):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url)
    url = stage.mock_engine("elsewhere").url
    register(service, "w", url=url)
    engine = stage.mock_engine("w", "--nats", broker.url, "--no-delay")
    complete(engine, [1] * 17)
    eventually(lambda: scores(service, [1] * 16) == {"w": 16})
    assert select(service, [1])["endpoint"] == url

    assert service.post("/unregister", {"instance_id": "w", "model_name": "m"}).status == 200
    complete(engine, [2] * 17, headers={"x-kvatlas-flush": "1"})
    stage.mock_engine("later", "--nats", broker.url)
    await_exact(service, "later")
    assert set(workers(service)) == {"later"}
    register(service, "w")
    eventually(lambda: scores(service, [2] * 16) == {"w": 16})
    engine.stop()
    eventually(lambda: workers(service).get("w", {}).get("source") == "none")


def test_flags_name_a_url_an_event_endpoint_and_a_replay_endpoint(stage, engines):
    engine, url = engines(rank=1), stage.mock_engine("w").url
    engine.send(stored([1], A))
    service = stage.serve("--model", "m", "--workers", f"a:1={engine.endpoint}+{url}+{engine.replay_endpoint}")
    eventually(lambda: scores(service, A) == {"a": 4})
    assert (select(service, A)["endpoint"], select(service, A)["dp_rank"]) == (url, 1)


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig")])
def test_the_file_is_reloaded_and_a_bad_one_changes_nothing(stage, engines, tmp_path, saved):
    def write(text):
        (tmp_path / "next").write_bytes(saved(text))
        (tmp_path / "next").replace(config)

    config, engine = tmp_path / "kvatlas.toml", engines()
    kept = f'model = "m"\n[[workers]]\ninstance_id = 1\nendpoint = "{engine.endpoint}"\n'
    write(kept + '[[workers]]\ninstance_id = "2"\n')
    service = stage.serve("--config", config)
    attach(service, "api", engines())
    engine.await_subscriber().send(stored([1], A))
    eventually(lambda: scores(service, A) == {"1": 4})
    assert set(workers(service)) == {1, "2", "api"}

    write(kept + "[[workers]]\ninstance_id = 3\nendpont = 1\n")
    assert "number 2: a worker has no field endpont" in eventually(lambda: warnings(service).get("bad_config"))["cause"]
    assert set(workers(service)) == {1, "2", "api"}

    write('policy = "lmetric"\n' + kept + '[[workers]]\ninstance_id = 3\nadapters = ["sql"]\n')
    eventually(lambda: set(workers(service)) == {1, 3, "api"} and set(warnings(service)) == {"restart_needed"})
    assert scores(service, A) == {"1": 4}
    assert choosable(service, lora_name="sql") == {3}


def test_a_flag_beats_the_environment_which_beats_the_file(stage, tmp_path):
    config = tmp_path / "kvatlas.toml"
    config.write_text('policy = "lmetric"\nmax-index-bytes = "3MiB"\nmodels = ["m"]\nshadow = true\n')
    environment = {"KVATLAS_CONFIG": str(config)}
    for flags, more, policy in (
        ([], {}, "lmetric"),
        ([], {"KVATLAS_POLICY": "dynamo"}, "dynamo"),
        (["--policy", "round-robin"], {"KVATLAS_POLICY": "dynamo"}, "round-robin"),
    ):
        service = stage.serve(*flags, env=environment | more)
        status = service.get("/status").json
        assert (status["policy"], status["max_index_bytes"]) == (policy, 3 << 20)
        assert service.stop() == 0


def test_wrong_usage_exits_with_2_and_names_the_cause(stage, tmp_path):
    def config(text):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.toml"
        path.write_text(text)
        return ["--config", path]

    taken = f"127.0.0.1:{stage.serve().port}"
    for flags, cause in (
        (["--nonsense"], "--nonsense"),
        (["--policy", "best"], "round-robin"),
        (["--threads", "0"], "the least is 1"),
        (["--max-body-bytes", "5XB"], '"5XB"'),
        (["--ready-timeout", "soon"], "30s"),
        (["--workers", "1=tcp://127.0.0.1:1"], "needs --model"),
        (["--model", "m", "--workers", "tcp://127.0.0.1:1"], "expected something like"),
        (["--model", "m", "--workers", "1=tcp://127.0.0.1:1,1=tcp://127.0.0.1:2"], "named twice"),
        (["--dynamo-subject", "s"], "needs --nats"),
        (["--config", tmp_path / "missing"], "cannot read"),
        (config("\npolicy = "), ".toml:2:"),
        (config("polcy = 1"), "polcy is not a setting"),
        (config("threads = -1"), ".toml:1: threads"),
        (config("[serve]\nthreads = 1"), "top of the file"),
        (config("[[workers]]\nurl = 'http://127.0.0.1:1'"), "instance_id is missing"),
    ):
        result = kvatlas("serve", "--listen", taken, *flags)
        assert result.returncode == 2 and cause in result.stderr and not result.stdout, result.stderr
    result = kvatlas("serve", "--listen", taken)
    assert result.returncode == 1 and taken in result.stderr
    assert (kvatlas().returncode, kvatlas("nonsense").returncode) == (2, 2)
    assert kvatlas("--version").stdout.startswith("kvatlas 0.")
