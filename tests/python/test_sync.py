"""reloom.sync.SGLang with a checkpoint as the source, against stand-in servers."""

import logging
import shutil
import traceback
from pathlib import Path

import pytest
import torch

import reloom
from judges import folders, mxfp4
from judges.engine_launcher import UNFINISHED
from judges.hf_models import load_model, make_reference
from judges.quantizers import in_mxfp4
from judges.tensors import edit_config, read_config, read_tensors
from reloom.sync import SGLang

RECEIVE = "/update_weights_from_distributed"
GPT_OSS, QWEN = "gpt-oss-square", "qwen3-moe"
KEY = 'sk-"secret"-0123456789'


def client_of(*engines, **options):
    return SGLang([engine.url for engine in engines], **{"bucket_size": "128KiB"} | options)


def changes(engine):
    """The requests that were more than questions, without repeats."""
    calls = [path for path in engine.calls if not path.endswith(("_info", "/ready", "/generate"))]
    return [path for path, before in zip(calls, [None, *calls], strict=False) if path != before]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return mxfp4.save_mxfp4(tmp_path_factory.mktemp("mxfp4"), GPT_OSS, rms_norm_eps=1e-5)


@pytest.mark.parametrize("name", [GPT_OSS, "gpt-oss", QWEN, "qwen3-tied"])
def test_servers_of_either_age_and_any_size_take_two_updates(start_engine, generations, name):
    first, *later = generations(name)
    engines = [start_engine(first, tp_size=2), start_engine(first, old=True)]
    with client_of(*engines) as client:
        for version, folder in enumerate(later, 1):
            assert not engines[0].holds(folder)
            client.update(reloom.open(folder), version)
            for engine in engines:
                assert engine.holds(folder)
                assert engine.status == ("running", str(version))
    join = ["/init_weights_update_group"]
    pause = ["/pause_generation", "/flush_cache", "/update_weight_version"]
    publish = ["/update_weight_version", "/continue_generation"]
    sessions = ["/begin_weight_update", RECEIVE, "/end_weight_update"]
    for engine, send in zip(engines, [sessions, [RECEIVE]], strict=True):
        expected = join + pause + send + publish + pause + send + publish
        assert changes(engine) == [*expected, "/destroy_weights_update_group"]
        assert engine.calls.count(RECEIVE) > 4


@pytest.mark.parametrize("name", [GPT_OSS, QWEN])
def test_update_from_disk_outlives_the_last_folder(start_engine, generations, name, tmp_path):
    first, *later = generations(name)
    engines = [
        start_engine(first, dp_size=2, pp_size=2, load_format="dummy"),
        start_engine(first, old=True),
    ]
    client = client_of(*engines)
    for version, folder in enumerate(later):
        client.update_from_disk(copy := folders.copy(folder, tmp_path / str(version)), version)
        shutil.rmtree(copy)
        assert all(e.holds(folder) and e.status == ("running", str(version)) for e in engines)


def test_a_busy_cache_is_flushed_again_and_no_version_is_made_up(start_engine, generations):
    first, second, _ = generations(QWEN)
    engine = start_engine(first, dp_size=2, tp_size=2, enable_dp_attention=True)
    engine.fail("/flush_cache", "reject")
    engine.fail("/flush_cache", "reject")
    with client_of(engine) as client:
        client.update(reloom.open(second))
    assert engine.calls.count("/flush_cache") == 3
    assert engine.holds(second)
    assert engine.status == ("running", "default")


def test_mxfp4_goes_as_it_is_or_decoded(start_engine, generations, packed, tmp_path):
    other = folders.copy(packed, tmp_path / "other")
    folders.edit_tensors(other, {k: v.flip(0) for k, v in read_tensors(packed).items()})
    engine = start_engine(other, moe_runner_backend="deep_gemm")
    assert not engine.holds(packed)
    with client_of(engine) as client:
        client.update(reloom.open(packed))
    assert engine.holds(packed)

    engine = start_engine(generations(GPT_OSS)[1])
    with client_of(engine) as client:
        client.update(reloom.open(packed))
    assert engine.holds(packed)


def assert_refused(engine, folder, naming, disk_too=True, **options):
    """And the engine is left as it was."""
    client = client_of(engine, **options)
    with pytest.raises(reloom.Error, match=f"nothing was sent: {engine.url}: .*{naming}"):
        client.update(reloom.open(folder))
    if disk_too:
        with pytest.raises(reloom.Error, match=naming):
            client.update_from_disk(folder)
    assert changes(engine) == []


@pytest.mark.parametrize("old", [False, True])
def test_what_sglang_joins_arrives_in_one_request(start_engine, generations, old):
    first, second, _ = generations("deepseek-v3")
    assert read_config(first)["q_lora_rank"]
    engine = start_engine(first, old=old)
    with client_of(engine, bucket_size=1) as client:
        client.update(reloom.open(second))
    assert engine.holds(second)


@pytest.mark.parametrize(
    ("launch", "naming", "disk_too"),
    [
        ({"json_model_override_args": '{"sliding_window": 7}'}, "sliding_window is 7 there", True),
        (
            {"json_model_override_args": '{"num_hidden_layers": 2, "layer_types": null}'},
            "2 there",
            True,
        ),
        ({"quantization": "fp8"}, "quantized with 'fp8'", True),
        ({"quantization": "mxfp4"}, "(repacks MXFP4|would drop)", True),
        ({"ep_size": 2}, "ep_size", True),
        ({"old": True, "moe_runner_backend": "flashinfer_trtllm"}, "flashinfer_trtllm", True),
        ({"tp_size": None}, "router", True),
        ({"dp_size": 2}, "dp_size 2", False),
        ({"pp_size": 2}, "pp_size 2", False),
    ],
)
def test_a_launch_that_would_go_wrong_is_refused(
    start_engine, generations, launch, naming, disk_too
):
    first, second, _ = generations(GPT_OSS)
    assert_refused(start_engine(first, **launch), second, naming, disk_too)


def test_a_head_that_sglang_would_not_tie_is_refused(start_engine, generations):
    first, second, *_ = generations("qwen3-moe-half")
    engine = start_engine(first)
    with client_of(engine) as client, pytest.raises(reloom.Error, match="ignores tie_word"):
        client.update(reloom.open(second))
    assert changes(engine) == []


def test_another_model_or_encoding_is_refused(start_engine, generations, packed):
    plain = generations(GPT_OSS)[0]
    for old in (False, True):
        engine = start_engine(plain, old=old)
        assert_refused(engine, generations(QWEN)[0], "serves a 'gpt_oss' model")
        assert_refused(engine, generations("gpt-oss")[0], "64 there and 96 here")
        assert_refused(engine, packed, "would drop", quant="mxfp4")
        engine = start_engine(packed, old=old, moe_runner_backend="marlin")
        assert_refused(engine, plain, "(repacks MXFP4|would drop)")
        assert_refused(engine, packed, "repacks MXFP4")


@pytest.mark.parametrize("quant", [None, "mxfp4"])
def test_bf16_experts_are_encoded_for_an_mxfp4_server(
    start_engine, generations, packed, tmp_path, quant
):
    plain = generations(GPT_OSS)[1]
    engine = start_engine(packed, moe_runner_backend="deep_gemm")
    with client_of(engine, quant=quant) as client:
        client.update(reloom.open(plain), version="encoded")
    folders.write_shards(folders.copy(packed, tmp_path / "twin"), in_mxfp4(read_tensors(plain)))
    assert engine.holds(tmp_path / "twin") and engine.status == ("running", "encoded")


def test_a_folder_with_a_mix_of_encodings_is_refused(start_engine, generations, packed, tmp_path):
    mixed, name = folders.copy(packed, tmp_path / "mixed"), "model.layers.0.mlp.experts."
    plain = {k: v for k, v in read_tensors(generations(GPT_OSS)[0]).items() if k.startswith(name)}
    dropped = dict.fromkeys(key for key in read_tensors(packed) if key.startswith(name))
    folders.edit_tensors(mixed, dropped | plain)
    client = client_of(start_engine(packed, moe_runner_backend="deep_gemm"))
    with pytest.raises(reloom.Error, match=r"layers\.0\.experts.* is not quantized in it"):
        client.update_from_disk(mixed)


def test_one_wrong_server_stops_the_update_of_all(start_engine, generations):
    good, wrong = start_engine(generations(QWEN)[0]), start_engine(generations(GPT_OSS)[0])
    with pytest.raises(reloom.Error, match=wrong.url):
        client_of(good, wrong).update(reloom.open(generations(QWEN)[1]))
    assert changes(good) == []


@pytest.mark.parametrize("model_path", ["/on/another/host", "relative"])
def test_what_the_engine_cannot_tell_must_be_stated(
    start_engine, generations, packed, model_path, tmp_path, monkeypatch
):
    first, second, _ = generations(GPT_OSS)
    folders.copy(first, tmp_path / "relative")
    monkeypatch.chdir(tmp_path)
    engine = start_engine(first, model_path=model_path)
    assert_refused(engine, second, "serves=")
    for stated in (packed, packed / "config.json", read_config(packed)):
        assert_refused(engine, second, "(repacks MXFP4|would drop)", serves=stated)
    qwen = generations(QWEN)[0]
    assert_refused(engine, qwen, "serves a 'gpt_oss' model", serves=qwen)
    with client_of(engine, serves=first) as client:
        client.update(reloom.open(second))
    assert engine.holds(second)


def test_a_folder_that_engines_would_misread_is_refused(start_engine, generations, tmp_path):
    first, second, _ = generations(QWEN)
    engine = start_engine(first)
    client = client_of(engine)
    stacked = make_reference(
        tmp_path / "stacked", QWEN, seed=5, fused=True, rms_norm_eps=1e-5
    ).folder
    with pytest.raises(reloom.Error, match=r"experts\.gate_up_proj.*drop silently"):
        client.update_from_disk(stacked)
    reloom.convert(second, tmp_path / "megatron", "megatron")
    with pytest.raises(reloom.Error, match="not a Hugging Face folder"):
        client.update_from_disk(tmp_path / "megatron")
    short = folders.copy(second, tmp_path / "short")
    folders.edit_tensors(short, {"model.layers.1.mlp.experts.3.up_proj.weight": None})
    with pytest.raises(reloom.Error, match="up_proj"):
        client.update_from_disk(short)
    doubled = folders.copy(second, tmp_path / "doubled")
    shutil.copy(first / "model.safetensors", doubled / "older.safetensors")
    with pytest.raises(reloom.Error, match=r"older\.safetensors"):
        client.update_from_disk(doubled)
    assert changes(engine) == []
    with client:  # Any layout can be sent, though.
        client.update(reloom.open(stacked))
    assert engine.holds(stacked)


@pytest.mark.parametrize(
    ("path", "how", "after"),
    [
        ("/pause_generation", "reject", 0),
        ("/begin_weight_update", "deny", 0),
        (RECEIVE, "reject", 2),
        (RECEIVE, "fail-late", 2),
        (RECEIVE, "deny", 2),
        (RECEIVE, "stall", 2),
        (RECEIVE, "die", 2),
        ("/end_weight_update", "reject", 0),
        ("/update_weight_version", "reject", 0),
        ("/update_weight_version", "reject", 1),
        ("/continue_generation", "reject", 0),
    ],
)
def test_a_failure_leaves_all_paused_and_a_resend_heals(
    start_engine, generations, path, how, after
):
    first, second, _ = generations(GPT_OSS)
    sound, faulty = start_engine(first), start_engine(first, tp_size=2)
    faulty.fail(path, how, after)
    weights = reloom.open(second)
    # Only a stall may be found by the clock: otherwise this timeout would outlast the tests.
    with client_of(sound, faulty, timeout=3 if how == "stall" else 3600) as client:
        with pytest.raises(reloom.Error, match=f"{faulty.url}.* stays paused"):
            client.update(weights, "new")
        assert sound.status == UNFINISHED
        assert path == "/continue_generation" or "/continue_generation" not in sound.calls
        with pytest.raises(reloom.Error, match="send it again"):
            client.check(weights)
        if how == "die":
            faulty = start_engine(first, port=faulty.port, tp_size=2)
        else:
            assert faulty.status == UNFINISHED
            faulty.release()
        with client if how == "reject" and after else client_of(sound, faulty) as resender:
            resender.update(weights, "again")
    for engine in (sound, faulty):
        assert engine.holds(second)
        assert engine.status == ("running", "again")


def test_the_disk_heals_a_failed_broadcast_and_its_own_failure(start_engine, generations):
    first, second, _ = generations(QWEN)
    engine = start_engine(first)
    engine.fail(RECEIVE, "reject", after=1)
    engine.fail("/update_weights_from_disk", "reject")
    client = client_of(engine)
    with pytest.raises(reloom.Error, match="HTTP 400"):
        client.update(reloom.open(second), 1)
    with pytest.raises(reloom.Error, match=r"loading: .*HTTP 400"):
        client.update_from_disk(second, 1)
    assert engine.status == UNFINISHED
    client.update_from_disk(second, 1)
    assert engine.holds(second)
    assert engine.status == ("running", "1")


def test_a_source_that_has_changed_is_not_sent(start_engine, generations, tmp_path):
    first, second, _ = generations(QWEN)
    engine = start_engine(first)
    weights = reloom.open(copy := folders.copy(second, tmp_path / "copy"))
    with (copy / "model.safetensors").open("r+b") as file:
        file.truncate(file.seek(0, 2) // 2)
    with pytest.raises(reloom.Error, match=r"nothing was sent.*model\.safetensors"):
        client_of(engine).update(weights, 1)
    assert changes(engine) == []


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's table of sockets")
def test_the_group_listens_on_one_interface_until_closed(start_engine, generations):
    def listening():
        tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
        rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()]
        ours = {fd.resolve().name for fd in Path("/proc/self/fd").iterdir()}
        return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours}

    first, second, _ = generations(QWEN)
    engine, before = start_engine(first), listening()
    with client_of(engine) as client:
        client.update(reloom.open(second))
        assert {address.split(":")[0] for address in listening() - before} == {"0100007F"}
    assert listening() <= before


def test_keys_go_to_the_engine_and_nowhere_else(
    start_engine, generations, monkeypatch, caplog, capfd
):
    first, second, _ = generations(QWEN)
    engine = start_engine(first, api_key=KEY, admin_key="admin-secret")
    bystander, weights, said = start_engine(first), reloom.open(second), []
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, bystander.url)
    monkeypatch.setenv("no_proxy", "")
    caplog.set_level(logging.DEBUG)

    def fails(naming, **keys):
        with pytest.raises(reloom.Error, match=naming) as caught:
            client = client_of(engine, **keys)
            said.append(repr([client, vars(client)]))
            client.update(weights)
        said.extend(traceback.format_exception(caught.value))

    keys = {"api_key": KEY, "admin_api_key": "admin-secret"}
    fails("HTTP 401.*api_key")
    fails("HTTP 401.*<api key>", api_key=f"wrong {KEY}")
    fails("--admin-api-key", api_key=KEY)
    fails("newline", api_key=KEY + "\n")
    engine.fail("/model_info", bystander.url)
    fails("redirects are not followed", **keys)
    engine.fail(RECEIVE, "reject")
    fails("for key <api key>", **keys)
    with client_of(engine, **keys) as client:
        client.update(weights)
        client.check(weights)
    assert bystander.calls == []
    assert "secret" not in "".join([*said, caplog.text, *capfd.readouterr()])


@pytest.mark.parametrize(
    ("urls", "options", "naming"),
    [
        ([], {}, "at least one"),
        (["http://127.0.0.1:1", "http://127.0.0.1:1/"], {}, "only once"),
        ("127.0.0.1:1", {}, "http://host:port"),
        ("http://127.0.0.1:secret", {}, "bad host or port"),
        ("http://me:secret@127.0.0.1:1", {}, "use api_key"),
        ("http://127.0.0.1:1", {"timeout": 0}, "timeout"),
        ("http://127.0.0.1:1", {"backend": "mpi"}, "backend"),
        ("http://127.0.0.1:1", {"dtype": "fp8"}, "dtype"),
        ("http://127.0.0.1:1", {"route": "fast"}, "route"),
        ("http://127.0.0.1:1", {"rollouts": "wait"}, "rollouts"),
    ],
)
def test_bad_arguments(urls, options, naming):
    with pytest.raises(reloom.Error, match=naming) as caught:
        SGLang(urls, **options)
    assert "secret" not in str(caught.value)


def test_a_path_is_not_a_source(start_engine, generations):
    folder = generations(QWEN)[0]
    with pytest.raises(reloom.Error, match=r"reloom\.open"):
        client_of(start_engine(folder)).update(str(folder))


@pytest.mark.parametrize("name", [GPT_OSS, "qwen3-moe-square"])
def test_check_passes_bf16_and_fails_one_transposed_expert(
    start_engine, generations, name, tmp_path
):
    folder = generations(name)[0]
    tensors, broken = read_tensors(folder), folders.copy(folder, tmp_path / "broken")
    if name == GPT_OSS:
        down = tensors[key := "model.layers.1.mlp.experts.down_proj"].clone()
        down[2] = down[2].T.clone()
    else:
        down = tensors[key := "model.layers.1.mlp.experts.2.down_proj.weight"].T.contiguous()
    folders.edit_tensors(broken, {key: down})
    good, bad = (start_engine(one, dtype="bfloat16") for one in (folder, broken))
    weights = reloom.open(folder)
    [report] = client_of(good).check(weights)
    assert report.url == good.url
    assert 0 < report.mean_abs < report.max_abs
    with pytest.raises(reloom.Error, match=rf"{bad.url} by [\d.]+ on average") as caught:
        client_of(good, bad).check(weights)
    assert good.url not in str(caught.value)


def test_check_takes_the_trainers_own_figures(start_engine, generations):
    folder, other, _ = generations(GPT_OSS)
    client, model = client_of(start_engine(folder)), load_model(folder).requires_grad_(False)
    ids = client.probe()
    logits = model(ids).logits
    padded = torch.nn.functional.pad(logits, (0, 8), value=50.0)
    log_probs = logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    for reference in (model, logits, padded, log_probs, reloom.open(folder)):
        [report] = client.check(reference, tolerance=1e-4)
        assert report.tokens == log_probs.numel()
    assert client.check(model, input_ids=[5, 103, 7])[0].tokens == 2
    for reference, naming in [
        (load_model(other), "does not hold"),
        (logits * torch.nan, "by nan"),
        (logits.transpose(0, 1), "shape"),
        (lambda ids: None, "NoneType"),
    ]:
        with pytest.raises(reloom.Error, match=naming):
            client.check(reference)
    with pytest.raises(reloom.Error, match="below 104"):
        client.check(model, input_ids=[1, 104])


def test_the_probe_outruns_the_window(start_engine, generations, tmp_path):
    wide, wider = (folders.copy(generations(GPT_OSS)[0], tmp_path / name) for name in "ab")
    edit_config(wide, sliding_window=128)
    edit_config(wider, sliding_window=129)
    client = client_of(start_engine(wide))
    client.check(reloom.open(wide), tolerance=1e-3)
    with pytest.raises(reloom.Error, match="does not hold"):
        client.check(reloom.open(wider), tolerance=1e-3)
    edit_config(wide, sliding_window=2**20, max_position_embeddings=2**21)
    assert client.probe().shape == (4, 64)
