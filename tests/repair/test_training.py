import math

import numpy as np
import pandas as pd
import pytest
import torch
from toys import HandWrittenDro, assert_close

from lightning_selective import GroupBalancedSampler, GroupDRO


@pytest.mark.parametrize("rebalance", [False, True])
@pytest.mark.parametrize("adjustment", [0, 2])
def test_dro_matches_a_hand_written_update(rebalance, adjustment):
    counts = [900, 90, 9, 1]
    dro = GroupDRO(4, step_size=0.1, adjustment=adjustment, group_counts=counts, rebalance=rebalance)
    reference = HandWrittenDro(4, 0.1, adjustment, counts, rebalance)
    for _ in range(30):
        losses, groups = torch.rand(12, requires_grad=True), torch.multinomial(torch.tensor([8.0, 4, 1, 0.5]), 12, True)
        ours, theirs = dro(losses, groups), reference(losses, groups)
        assert_close(ours, theirs, 1e-5)
        assert_close(*(torch.autograd.grad(loss, losses)[0] for loss in (ours, theirs)), 1e-5)
        assert_close(dro.weights, reference.q)


def test_known_traps():
    assert GroupDRO(2, step_size=0)(torch.tensor([1.0, 1, 1, 3]), torch.tensor([0, 0, 0, 1])) == 2
    dro, losses = GroupDRO(3, step_size=math.log(2)), torch.ones(2, requires_grad=True)
    loss = dro(losses, torch.tensor([0, 1]))
    assert_close([loss.detach(), *dro.weights, *torch.autograd.grad(loss, losses)[0]], [0.8, 0.4, 0.4, 0.2, 0.4, 0.4])
    dro = GroupDRO(2, step_size=1)
    dro(torch.tensor([100.0, 99]), torch.tensor([0, 1]))
    assert_close(dro.weights, [0.731, 0.269], 1e-3)


def test_weights_survive_eval_mode_overflow_and_casts():
    dro, groups = GroupDRO(2).bfloat16(), torch.tensor([0, 1])
    dro(torch.tensor([0.01, 0.0]).bfloat16(), groups)
    before = dro.weights
    assert before.dtype == torch.float32 and before[0] > before[1]
    dro(torch.tensor([math.inf, 0]), groups)
    dro.eval()(torch.tensor([5.0, 0]), groups)
    assert dro.weights.equal(before)


def test_counts_are_part_of_the_state():
    dro = GroupDRO(2, adjustment=1)
    with pytest.raises(ValueError, match="needs `group_counts`"):
        dro(torch.ones(1), torch.tensor([0]))
    dro.load_state_dict(GroupDRO(2, group_counts=[100, 1]).state_dict())
    dro(torch.ones(2), torch.tensor([0, 1]))
    assert dro.weights[1] > dro.weights[0]


def test_dro_compiles_to_one_graph_and_flags_bad_ids_there():
    dro, reference = GroupDRO(4, rebalance=True), HandWrittenDro(rebalance=True)
    compiled = torch.compile(dro, fullgraph=True, backend="aot_eager")
    for index in range(4):
        losses, groups = torch.rand(8, requires_grad=True), torch.randint(index + 1, (8,))
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            assert_close(compiled(losses, groups), reference(losses, groups))
    loss = compiled(losses, groups + 2)
    assert loss.isnan() and torch.autograd.grad(loss, losses)[0].isfinite().all()
    with pytest.raises(ValueError, match="outside 0 to 3"):
        dro.check()


def test_dro_bad_input_changes_nothing():
    dro = GroupDRO(2)
    with pytest.raises(ValueError, match='reduction="none"'):
        dro(torch.tensor(1.0), torch.tensor([0]))
    with pytest.raises(ValueError, match="2 row"):
        dro(torch.ones(3), torch.tensor([0, 2, -1]))
    assert dro.weights.tolist() == [0.5, 0.5]
    with pytest.raises(ValueError, match="`step_size`"):
        GroupDRO(2, step_size=-1)


def test_the_sampler_balances_groups_and_rows_within_them():
    groups = pd.Series(["a"] * 90 + ["b"] * 8 + ["c"] * 2, index=range(100, 0, -1))
    shares = np.bincount(list(GroupBalancedSampler(groups, num_samples=90_000))) / 90_000
    np.testing.assert_allclose(shares, 1 / 3 / np.repeat([90, 8, 2], [90, 8, 2]), rtol=0.25)


def test_the_sampler_reshuffles_reproducibly_without_touching_global_randomness():
    state, sampler = torch.get_rng_state(), GroupBalancedSampler(torch.arange(50) % 3, seed=1)
    first, second = list(sampler), list(sampler)
    assert len(first) == len(sampler) == 50 and first != second
    sampler.set_epoch(0)
    assert list(sampler) == first and torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    "groups", [["", "a", "a"], [-1, 0, 0], list(torch.tensor([0, 1, 1])), pd.Categorical(["a", "b", "b"])]
)
def test_the_sampler_takes_any_integers_or_strings(groups):
    assert list(GroupBalancedSampler(groups, num_samples=30, seed=0)) == list(
        GroupBalancedSampler([0, 1, 1], num_samples=30, seed=0)
    )


@pytest.mark.parametrize(
    "groups", [["a", "a", math.nan], [0, 1, None], torch.tensor([0, 1, math.nan]), pd.array(["a", "a", None])]
)
def test_the_sampler_refuses_missing_groups(groups):
    with pytest.raises(ValueError, match="1 row.*Every row needs a group"):
        GroupBalancedSampler(groups)


@pytest.mark.parametrize("groups", [[], [[0, 1], [1, 1]], pd.Series([(0, 1), (1, 1)]), "ab"])
def test_the_sampler_refuses_anything_but_one_group_a_row(groups):
    with pytest.raises(ValueError, match="one integer or string per row"):
        GroupBalancedSampler(groups)
