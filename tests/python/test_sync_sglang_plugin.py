"""When the client leaves SGLang's plug-in alone. tests/peers/sglang runs the plug-in itself."""

import pytest

import reloom
from reloom.sync import SGLang


@pytest.mark.parametrize(
    ("launch", "changes_shapes", "logged"),
    [
        ({"enable_eplb": True}, False, ["EPLB"]),
        ({}, True, ["MoE kernels"]),
        ({"frontend": "rust"}, False, []),
    ],
)
def test_some_launches_keep_the_stock_route(
    start_engine, generations, caplog, launch, changes_shapes, logged
):
    first, second, _ = generations("qwen3-moe")
    states = [{"reloom": {"changes_shapes": changes_shapes}}]
    engine = start_engine(first, **{"frontend": "python", "internal_states": states} | launch)
    with SGLang(engine.url) as client:
        assert [client.update(reloom.open(second)).route for _ in range(2)] == ["stock"] * 2
    assert engine.holds(second)
    told = [message for message in caplog.messages if "cannot take the direct route" in message]
    assert all(words in message for words, message in zip(logged, told, strict=True))
    with pytest.raises(reloom.Error, match=r"nothing was sent.*Reloom installed beside SGLang"):
        SGLang(engine.url, route="direct").update(reloom.open(first))
