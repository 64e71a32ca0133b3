"""One suite for every strategy."""

import statistics

import pytest

import tuner
from tuner.search.strategies import STRATEGIES

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
BOWL = tuner.Space({name: range(12) for name in "abcde"})


def bowl(config):
    return None if config.a == 11 else 1 + sum((value - 7) ** 2 for value in config.values()) / 10


def run(space, strategy, trials, seed=0, measure=bowl, **options):
    search, asked = tuner.Search(space, strategy, seed, **options), []
    while len(asked) < trials and (configs := search.ask(4)):
        for config in configs:
            search.tell(config, measure(config))
        asked += configs
    return search, asked


@every_strategy
def test_each_valid_config_is_asked_once_and_then_none(strategy):
    space = tuner.Space({"a": range(7), "b": range(7)}, lambda config: config.a != config.b)
    search, asked = run(space, strategy, trials=1000)
    assert sorted((c.a, c.b) for c in asked) == [(c.a, c.b) for c in space]
    assert search.best[1] == min(map(bowl, space))


@every_strategy
def test_same_seed_gives_the_same_trials(strategy):
    assert run(BOWL, strategy, 24, seed=3)[1] == run(BOWL, strategy, 24, seed=3)[1]


@every_strategy
def test_huge_space_is_never_enumerated(strategy):
    checked = []
    space = tuner.Space({name: range(10) for name in "abcdefghij"}, lambda c: not checked.append(c))
    assert len(run(space, strategy, 20)[1]) == 20
    assert len(checked) < 20_000


@every_strategy
def test_config_told_beforehand_is_not_asked(strategy):
    search = tuner.Search(tuner.Space({"a": [1, 2]}), strategy)
    search.tell({"a": 1}, 0.5)
    assert search.ask(5) == [{"a": 2}]


@every_strategy
def test_search_goes_on_when_everything_fails(strategy):
    search, asked = run(BOWL, strategy, 20, measure=lambda config: None)
    assert (len(asked), search.best) == (20, None)


def test_costly_reports_reorder_the_shortlist():
    def seconds(config):
        return 1 + config.a * 7919 % 101 / 10  # no pattern in the knob itself

    def inspect(configs):
        shortlisted.extend(map(seconds, configs))
        return [{"spills": seconds(config)} for config in configs]

    shortlisted = []
    search = tuner.Search(tuner.Space({"a": range(5000)}), inspect=inspect)
    for config in search.ask(40):
        search.tell(config, seconds(config), {"spills": seconds(config)})
    proposed = [seconds(*search.ask(1)) for _ in range(10)]
    assert statistics.mean(proposed) < 0.7 * statistics.mean(shortlisted)


def test_cost_model_beats_random_search():
    def typical_best(strategy):
        return statistics.mean(run(BOWL, strategy, 80, seed)[0].best[1] for seed in range(3))

    assert typical_best("xgboost") < 1.3 < 1.6 < typical_best("random")


def test_failures_are_learnt_from():
    def fragile(config):
        return None if config.b + config.c > 9 else bowl(config)

    def late_failures(strategy):
        return sum(fragile(c) is None for c in run(BOWL, strategy, 100, measure=fragile)[1][40:])

    assert late_failures("xgboost") < 0.6 * late_failures("random")


def test_related_trials_give_a_head_start():
    prior = [(c, bowl(c) and 5 * bowl(c)) for c in run(BOWL, "xgboost", 80, seed=9)[1]]
    assert (
        run(BOWL, "xgboost", 4, prior=prior)[0].best[1] < 1.3 < run(BOWL, "xgboost", 4)[0].best[1]
    )


def test_related_trials_lose_their_say_when_results_disagree():
    def elsewhere(config):
        return 1 + sum((value - 1) ** 2 for value in config.values())

    prior = [(c, elsewhere(c)) for c in run(BOWL, "xgboost", 80, seed=9, measure=elsewhere)[1]]
    search, asked = run(BOWL, "xgboost", 80, prior=prior)
    assert bowl(asked[0]) > 10
    assert search.best[1] < 1.3


def test_trials_of_another_space_are_matched_by_their_features():
    def space(extent):
        return tuner.Space(
            {"tile": range(1, extent)}, features=lambda c: {"waste": extent % c.tile}
        )

    search = tuner.Search(space(77))
    search.learn([(c, 1 + 60 % c.tile + 1 / c.tile) for c in space(60)], space(60))
    assert {config.tile for config in search.ask(2)} == {7, 11}


@every_strategy
@pytest.mark.parametrize(
    "knobs", [{}, {"a": [1]}, {"a": [None, "x", (1, 2), -1.5, True], "b": [0, 0.5, 1e200]}]
)
def test_knobs_may_hold_any_values(strategy, knobs):
    space = tuner.Space(knobs)
    prior = [(config, 1.0) for config in space]
    assert len(run(space, strategy, 99, measure=lambda c: 1.0, prior=prior)[1]) == space.size


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tuner.Search(BOWL, "xgbost"), "did you mean 'xgboost'"),
        (lambda: tuner.Search({"a": [1]}), "must be a tuner.Space"),
        (lambda: tuner.Search(BOWL, prior=[1.0]), "a config and its seconds"),
        (lambda: tuner.Search(BOWL).ask(-1), "count must be"),
        (lambda: tuner.Search(BOWL).tell({"a": 1}, 1.0), "no value for 'b'"),
        (lambda: tuner.Search(BOWL).tell(next(iter(BOWL)), float("nan")), "positive number"),
    ],
)
def test_mistake_is_named(mistake, message):
    with pytest.raises(tuner.InputError, match=message):
        mistake()
