import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import ndg_rl
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.cli import main
from ndg_rl.evaluation.audit.adversarial_replies import DEFINITIONS
from ndg_rl.evaluation.comparison.results import REFERENCE_AGENT, Comparison
from ndg_rl.evaluation.comparison.series import extract_series
from ndg_rl.evaluation.metrics.intervals import Estimate, estimate_mean
from ndg_rl.evaluation.pages import curves
from ndg_rl.evaluation.pages.entries import (
    find_differing_settings,
    group_entries_by_recipe,
    read_entries,
)
from ndg_rl.evaluation.pages.glossary import REWARD_DESCRIPTIONS, describe_components
from ndg_rl.evaluation.pages.leaderboard import Leaderboard
from ndg_rl.evaluation.pages.plots import build_figure, compute_moving_average
from ndg_rl.evaluation.report import report
from ndg_rl.jobs.tensor_file import read_tensors, write_tensors
from ndg_rl.rewards.registry import BUILT_IN_REWARDS, resolve_reward
from tests.evaluation.test_cross_play import PLUGIN_SOURCE as WORD_COUNT_SOURCE

TINY_SETTINGS = {"updates": 2, "batch": 16, "max_turns": 2, "validation_dialogues": 2, "device": "cpu"}

HAGGLE_TASK_SOURCE = """
import ndg_rl

class Haggle(ndg_rl.Task):
    max_turns = 4
    def draw(self, rng): return {"price": "<b>" + str(rng.integers(10))}
    def opening(self, scenario): return []
    def answer(self, scenario, history): return "Sold."
    def ending(self, scenario, history): return "sold" if history[-1] == "Sold." else ""
    def last_move(self, scenario, history, side): return ("pay", "take")[side]
    def outcome(self, scenario, history, side): return 3 + side
"""


@pytest.fixture(scope="module")
def trained_run(tiny_model, tmp_path_factory):
    return ndg_rl.train(
        tmp_path_factory.mktemp("runs") / "first", model=tiny_model, **TINY_SETTINGS
    ).directory


@pytest.fixture
def plot_stub(monkeypatch):
    """Stub `render_plot` to return its `lines` argument instead of an image."""
    monkeypatch.setattr(curves, "render_plot", lambda lines: lines)


def copy_run(run_directory, directory, log=None, **settings):
    shutil.copytree(run_directory, directory)
    manifest = json.loads((directory / "run.json").read_text())
    manifest["settings"] |= settings
    (directory / "run.json").write_text(json.dumps(manifest))
    if log is not None:
        (directory / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))
    return directory


def make_validation_row(update, **fields):
    return {"update": update, "validation": {"kept": True, **fields}}


@pytest.fixture(scope="module")
def sweep_report(trained_run, tiny_data, tmp_path_factory):
    """The path and the `Comparison` of a report on four runs, two of which are seeds of one recipe."""
    directory, comparisons = tmp_path_factory.mktemp("sweep"), []
    for name, settings in {
        "grpo_default_seed0": {},
        "grpo_default_seed1": {"seed": 1},
        "ppo_default_seed0": {"algorithm": "ppo"},
        "reinforce_default_seed0": {"algorithm": "reinforce"},
    }.items():
        copy_run(trained_run, directory / "runs" / name, **settings)

    def record_evaluation(*arguments, **kwargs):
        comparisons.append(ndg_rl.evaluate(*arguments, **kwargs))
        return comparisons[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr("ndg_rl.evaluation.report.evaluate", record_evaluation)
        flags = ["--data", str(tiny_data / "train.jsonl"), "--count", "6", "--export", "table.md", "all.csv"]
        assert main(["report", "runs", "runs/ppo_default_seed0", *flags]) == 0
    return directory / "report.html", comparisons[0]


def test_report_shows_conclusion_and_pooled_seeds_without_overflow(sweep_report, browser):
    page_path, comparison = sweep_report
    browser.resize_viewport(1280, 900)
    browser.open_file(page_path)
    assert (browser.requested_urls, browser.error_events) == ([page_path.as_uri()], [])
    assert re.match(
        "By reward, runs/.* and runs/.* do not differ significantly", browser.get_texts(".conclusion")[0]
    )
    columns = [text.removesuffix(" collapsed") for text in browser.get_texts("#comparison thead th")[1:]]
    assert columns == [*comparison.rows] and columns[2] == "runs/grpo_default (2 seeds)"
    rewards = [f"{row['reward'].value:.3f}" for row in comparison.rows.values() if "reward" in row]
    assert browser.get_texts("#comparison tbody tr:first-child .value") == rewards
    assert browser.get_texts("#comparison .conditions") == [comparison.conditions.format_summary()]
    assert comparison.conditions.max_turns == TINY_SETTINGS["max_turns"]
    marker_colors = browser.evaluate_script(
        "[...document.querySelectorAll('#runs .dot')].map(e => e.style.background)"
    )
    assert marker_colors[0] == marker_colors[1] and len(set(marker_colors)) == 3
    assert browser.get_texts("#settings tbody tr > *") == [
        *("algorithm", "grpo", "ppo", "reinforce"),
        *("seed", "0, 1", "0", "0"),
    ]
    assert browser.evaluate_script("[...document.images].every(image => image.naturalWidth > 0)")
    overflow_script = (
        "[...document.querySelectorAll('html, .scroll, .card')].filter(e => e.scrollWidth > e.clientWidth)"
    )
    assert browser.evaluate_script(f"{overflow_script}.length") == 0
    assert (page_path.parent / "table.md").read_text() == comparison.table().to_markdown()
    assert "runs/grpo_default_seed1" in (page_path.parent / "all.csv").read_text()


def test_report_baseline_selector_updates_differences(sweep_report, browser):
    page_path, comparison = sweep_report
    browser.open_file(page_path)
    difference_selector = "#comparison tbody tr:first-child td:nth-of-type(2) .gap"
    for index, baseline_name in [(0, REFERENCE_AGENT), (2, "runs/ppo_default_seed0")]:
        browser.click_element(f'#comparison [value="{index}"]')
        [displayed_text] = browser.get_visible_texts(difference_selector)
        difference = (
            comparison.rows["supervised sampling"]["reward"] - comparison.rows[baseline_name]["reward"]
        )
        assert displayed_text.split()[0] == f"{difference.value:+.3f}"
        assert browser.get_visible_texts(".from") == browser.get_visible_texts(f".from-{index}")


def test_report_defines_all_metrics_curves_and_adversarial_replies(sweep_report, browser):
    browser.open_file(sweep_report[0])
    assert len(browser.get_texts("#comparison .direction")) == len(browser.get_texts("#comparison tbody tr"))
    assert len(browser.get_texts("#curves .direction")) == len(browser.get_texts("figure")) == 10
    assert browser.get_texts("#comparison .part th span") == [
        "ease_of_answering",
        "information_flow",
        "coherence",
    ]
    strategy_definitions = dict(
        zip(*(browser.get_texts(f"#audit tbody th {tag}") for tag in ("span", "small")), strict=True)
    )
    assert {
        "dull",
        "empty",
        "best constant",
    } <= strategy_definitions.keys() and strategy_definitions.items() <= DEFINITIONS.items()
    assert {REFERENCE_AGENT, "supervised sampling", "people"} <= set(browser.get_texts("#terms dt"))
    assert REWARD_DESCRIPTIONS.keys() >= BUILT_IN_REWARDS.keys()


def test_report_dialogues_show_rewards_and_terminal_turn(sweep_report, browser):
    page_path, comparison = sweep_report
    browser.open_file(page_path)
    endings = set()
    for position, transcript in enumerate(comparison.transcripts["runs/grpo_default_seed0"], start=1):
        card_selector = f"details:nth-of-type({position}) .dialogue:nth-child(2)"
        assert browser.get_texts(f"{card_selector} .utterance") == [*transcript.opener, *transcript.texts]
        assert browser.get_texts(f"{card_selector} .reward b") == [
            f"{reward['total']:.3f}" for reward in transcript.rewards
        ]
        assert (
            browser.get_texts(f"{card_selector} .terminal .utterance")
            == transcript.texts[transcript.lasted :]
        )
        assert transcript.ending in browser.get_texts(f"{card_selector} :is(.ending-reason, .ending)")[0]
        endings.add(transcript.ending)
    assert endings - {"limit"}
    last_selector = "details:last-of-type"
    assert not browser.get_visible_texts(f"{last_selector} .utterance")
    browser.click_element(f"{last_selector} summary")
    assert browser.get_visible_texts(f"{last_selector} .utterance")


def test_leaderboard_labels_differences_by_metric_direction(trained_run, tmp_path):
    def make_row(**values):
        return {
            key: Estimate(value, value + np.array([-0.01, 0.01]) * value) for key, value in values.items()
        }

    entries = read_entries([copy_run(trained_run, tmp_path / "runs" / "a").parent])
    entries += read_entries([copy_run(trained_run, tmp_path / "more" / "b", reward="li2016").parent])
    metrics = {
        REFERENCE_AGENT: make_row(reward=0.2, dull=0.1, turns=3, words=5),
        "a": make_row(reward=0.1, dull=0.3, turns=3, words=9),
        "b": make_row(reward=0.15, dull=0.05, turns=2, words=5),
    }
    leaderboard = Leaderboard(Comparison(metrics, {}, "partner"), entries, {})
    assert leaderboard.ranking == ["b", "a"] and leaderboard.conclusions[0].startswith(
        "By reward, b outperforms a"
    )
    assert [leaderboard.compute_difference("a", REFERENCE_AGENT, key).label for key in metrics["a"]] == [
        "worse",
        "worse",
        "",
        "higher",
    ]
    assert (leaderboard.find_metrics("b", "better", "a"), leaderboard.find_metrics("b", "worse", "a")) == (
        ["reward", "dull replies"],
        ["turns"],
    )
    assert re.search(
        "No run is significantly better.*different rewards.*one seed", " ".join(leaderboard.warnings)
    )
    single_run_leaderboard = Leaderboard(
        Comparison({name: metrics[name] for name in (REFERENCE_AGENT, "a")}, {}, ""), entries[:1], {}
    )
    assert single_run_leaderboard.conclusions[0].startswith(f"By reward, {REFERENCE_AGENT} outperforms a")


def test_report_escapes_markup_and_flags_collapse(trained_run, tmp_path, browser, markup):
    log = [
        {"update": 1, "replies": 16, f"rewards/{markup}": 1.0},
        make_validation_row(2, collapsed=True, commonest_share=0.9, commonest_reply=markup),
    ]
    run = copy_run(trained_run, tmp_path / "<b>$\\run{$", log, options={"beta": markup})
    (tmp_path / "openers.txt").write_text(f"{markup}\nHello?\n")
    browser.open_file(report(run, tmp_path / "page.html", data=tmp_path / "openers.txt", count=2))
    assert markup in browser.get_texts("summary") and markup in browser.get_texts(".dialogue .utterance")
    assert markup in browser.get_texts("figcaption b") and markup in browser.get_texts("#settings td")
    assert browser.get_texts("#runs h3") == [f"{run} collapsed"]
    assert f"at update 2, 90% of the replies were “{markup}”" in browser.get_texts("#summary .alarm")[0]
    assert (len(browser.requested_urls), browser.error_events, browser.get_texts("script")) == (1, [], [])


def test_collapse_message_notes_earlier_saved_agent(trained_run, tmp_path):
    collapsed_row = make_validation_row(
        2, kept=False, collapsed=True, commonest_share=0.5, commonest_reply="Yes."
    )
    [entry] = read_entries(
        [copy_run(trained_run, tmp_path / "late", [make_validation_row(1), collapsed_row])]
    )
    assert entry.collapse_message.endswith("The saved agent is from an earlier update.")
    [entry] = read_entries(
        [copy_run(trained_run, tmp_path / "recovered", [collapsed_row, make_validation_row(3)])]
    )
    assert not entry.collapse_message


def test_report_executes_plugin_only_if_passed_explicitly(trained_run, tmp_path, plot_stub):
    plugin, marker_path = tmp_path / "plugin.py", tmp_path / "trace"
    plugin.write_text(
        f"open({str(marker_path)!r}, 'w').close()\ndef count_letters(turn):\n 'Letters.'\n return len(turn.text)\n"
    )
    run = copy_run(
        trained_run, tmp_path / "run", [], reward=f"{plugin}:count_letters", partner=f"{plugin}:count_letters"
    )
    task_run = copy_run(trained_run, tmp_path / "task", [], task=f"{plugin}:count_letters")
    with pytest.raises(ndg_rl.InputError, match="Pass --reward"):
        report([run, task_run], tmp_path / "a.html", count=2)
    html = report([run, task_run], tmp_path / "a.html", count=2, reward="alive").read_text()
    assert not marker_path.exists()
    assert "is evaluated on alive. A plugin file is run only if --reward names it." in html
    assert "not evaluated in its task. A plugin file is run only if --task names it." in html
    html = report(run, tmp_path / "b.html", count=2, reward=f"{plugin}:count_letters").read_text()
    assert marker_path.exists()
    assert "is evaluated on" not in html and "<dd>Letters." in html


def test_task_report_shows_scenarios_and_outcomes_without_audit(trained_run, tmp_path, browser):
    (tmp_path / "haggle.py").write_text(HAGGLE_TASK_SOURCE)
    log = [
        make_validation_row(0, outcome=1.0, success=0.1, turns=2.0),
        {"update": 1, "loss": 3.0, "replies": 16},
        {"update": 2, "outcome": 2.0, "rewards/outcome": 1.0, "replies": 16},
        make_validation_row(2, outcome=2.0, success=0.2, turns=2.0),
    ]
    run = copy_run(
        trained_run, tmp_path / "run", log, task="haggle.py:Haggle", reward="outcome", partner="scripted"
    )
    browser.open_file(report(run, tmp_path / "page.html", count=2, task=f"{tmp_path}/haggle.py:Haggle"))
    assert [text.split()[:2] for text in browser.get_texts(".conclusion")][1] == ["By", "outcome,"]
    assert browser.get_texts("figcaption b") == ["outcome", "validation outcome", "validation success"]
    assert re.fullmatch(r'Scenario: {"price": "<b>\d"}', browser.get_texts("summary")[0])
    card_selector = "details:first-of-type .dialogue:last-child"
    assert browser.get_texts(f"{card_selector} .terminal > *") == [
        "Sold.",
        "The partner's turn ended the dialogue: sold.",
    ]
    assert browser.get_texts(f"{card_selector} .ending :is(q, b)") == ["pay", "take", "3"]
    assert browser.get_texts("#audit, #runs .note, .collapsed") == []


def test_task_report_shows_success_first_without_overflow(trained_run, tmp_path, browser, monkeypatch):
    def make_row(win_count, held_out_length):
        success = estimate_mean(np.arange(100) < win_count)
        base_metrics = {"outcome": success, "success": success, "length": estimate_mean([4, 6] * 50)}
        held_out_metrics = {f"stranger_{key}": value for key, value in base_metrics.items()}
        extreme_metrics = {
            "perplexity": estimate_mean([5e18, 7e18] * 50),
            "reward": estimate_mean([-1e-5, 0] * 50),
        }
        return (
            base_metrics
            | held_out_metrics
            | extreme_metrics
            | {"stranger_length": estimate_mean([held_out_length] * 100)}
        )

    def evaluate_with_fixed_metrics(*arguments, **kwargs):
        comparison = ndg_rl.evaluate(*arguments, **kwargs)
        rows = [make_row(10, 5), make_row(60, 5), make_row(30, 9)]
        metrics = dict(zip(comparison.metrics, rows, strict=True))
        for transcripts in comparison.transcripts.values():
            transcripts[0].ending = "repeat"
        return replace(comparison, metrics=metrics, best_success=0.9)

    monkeypatch.setattr("ndg_rl.evaluation.report.evaluate", evaluate_with_fixed_metrics)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "haggle.py").write_text(HAGGLE_TASK_SOURCE)
    copy_run(trained_run, tmp_path / "run", [], task="haggle.py:Haggle", reward="outcome", partner="scripted")
    browser.resize_viewport(800, 900)
    browser.open_file(report("run", tmp_path / "page.html", count=2, task="haggle.py:Haggle"))
    success_text, outcome_text = browser.get_visible_texts(".conclusion")
    assert success_text == (
        "Success: run reaches 30.0%; the best baseline, supervised sampling, reaches 60.0%. The optimum is 90.0%."
    )
    assert outcome_text.startswith("By outcome, supervised sampling outperforms run")
    assert browser.get_texts(".ranking tbody th") == ["supervised sampling", "run", REFERENCE_AGENT]
    labels = browser.get_texts("#comparison tbody th span")
    assert [label for label in labels if "held-out" in label] == ["length (held-out partner)"]
    assert "6.0e+18" in browser.get_texts("#comparison .value")
    assert not re.search(r"-0\.0+\b(?!\.)", browser.get_texts("main")[0])
    overflow_script = (
        "[...document.querySelectorAll('html, .scroll')].filter(e => e.scrollWidth > e.clientWidth)"
    )
    assert browser.evaluate_script(f"{overflow_script}.length") == 0
    assert browser.get_texts(".ending-reason")[0].endswith("it repeats its speaker's previous turn.")
    browser.resize_viewport(1240, 900)


def test_report_shows_cross_play_heat_map_at_phone_width(trained_run, browser, tmp_path, monkeypatch, markup):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.py").write_text(WORD_COUNT_SOURCE)
    run = copy_run(trained_run, tmp_path / markup.replace("/", "").partition(" $")[0], []).name
    partners = ["self", "p.py:one", "p.py:three", run]
    page_path = report(run, tmp_path / "page.html", count=2, task="p.py:WordCount", partner=partners)
    browser.resize_viewport(360, 800)
    browser.open_file(page_path)
    assert browser.error_events == []
    assert browser.get_visible_texts(".heat-map thead th")[:4] == [*partners[:3], f"{run} (unfinished)"]
    outcomes = np.array(browser.get_visible_texts(".heat-map td")[:12], float).reshape(3, 4)
    assert outcomes[:, 2] - outcomes[:, 1] == pytest.approx([10 * (3 - 1)] * 3)
    assert [*map(float, browser.get_visible_texts(".heat-map .worst")[:3])] == outcomes.min(1).tolist()
    elements = "[...document.querySelectorAll('.heat-map .scroll, .heat-map td')]"
    assert browser.evaluate_script(f"{elements}.filter(e => e.scrollWidth > e.clientWidth).length") == 0
    browser.resize_viewport(1240, 900)


def test_report_combines_models_saved_agents_and_unfinished_runs(
    trained_run, tiny_model, tmp_path, plot_stub
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    weights = read_tensors(model / "weights.safetensors")
    write_tensors(model / "weights.safetensors", {name: tensor * 0.9 for name, tensor in weights.items()})
    ndg_rl.load_agent(model).save(saved_agent := tmp_path / "saved")
    unfinished_run = copy_run(trained_run, tmp_path / "early", seed=1)
    (unfinished_run / "agent.safetensors").unlink()
    (unfinished_run / "log.jsonl").write_text('{"update": 1, "rew')
    runs = [copy_run(trained_run, tmp_path / "object", reward="<<lambda>>"), saved_agent, unfinished_run]
    html = report(runs, tmp_path / "page.html", count=2, reward="question").read_text()
    fingerprints = [ndg_rl.load_model(path).fingerprint for path in (tiny_model, model)]
    assert re.findall(r"On model <code>(\w+)", html) == fingerprints * 4
    for note in (
        "The run is unfinished",
        "The run has no saved agent",
        "A saved agent",
        "passed as a Python object",
    ):
        assert html.count(note) == 1
    single_run_html = report(unfinished_run, tmp_path / "alone.html").read_text()
    assert "Nothing is logged yet" in single_run_html and 'id="comparison"' not in single_run_html
    with pytest.raises(ndg_rl.InputError, match="these runs make 2"):
        report(runs, tmp_path / "other.html", export=tmp_path / "table.tex")


def test_report_command_rejects_invalid_arguments(trained_run, tiny_model, tmp_path, ndg, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments, message in [
        ([], "at least one run"),
        (["nowhere"], "no run directory"),
        ([tiny_model], "not a run directory"),
        ([trained_run, "--reward", "coherense"], "Did you mean 'coherence'"),
        ([trained_run, "--task", "deel"], "Did you mean 'deal'"),
        ([trained_run, "--data", "missing.txt"], "missing.txt"),
        ([trained_run, "--out", tmp_path], "is a directory"),
        ([trained_run, "--export", "table.doc"], "must end in"),
        ([trained_run, "--export", "a.md", "./a.md"], "one file twice"),
        ([trained_run, copy_run(trained_run, tmp_path / "other", reward="alive")], "Pass --reward"),
        ([trained_run, copy_run(trained_run, tmp_path / "longer", max_turns=3)], "Pass --turns"),
        ([trained_run, "--count", 1], "count must be at least 2"),
    ]:
        status, _, error = ndg("report", *arguments)
        assert status and message in error, arguments
    (tmp_path / "report.html").write_text("existing content")
    assert "--overwrite" in ndg("report", trained_run)[2]
    assert (tmp_path / "report.html").read_text() == "existing content"


def test_learning_curves_share_axes_only_for_equal_conditions(trained_run, tmp_path, plot_stub):
    overrides = [{}, {"validation_dialogues": 64}, {"reward": "li2016"}]
    runs = [
        copy_run(trained_run, tmp_path / str(index), **settings) for index, settings in enumerate(overrides)
    ]
    curves_by_title = {}
    for curve in curves.build_learning_curves(group_entries_by_recipe(read_entries(runs))):
        curves_by_title.setdefault(curve.panel.title, []).append((curve.conditions, len(curve.image_url)))
    assert curves_by_title["reward"] == [("reward: default", 2), ("reward: li2016", 1)]
    assert curves_by_title["validation distinct-2"] == [
        ("validation dialogues: 2", 2),
        ("validation dialogues: 64", 1),
    ]
    assert curves_by_title["KL"] == curves_by_title["validation turns"] == [("", 3)]


def test_figure_uses_nonlinear_axis_for_disparate_run_lengths():
    points = [(1000 * update, float(update > 1)) for update in range(1, 101)]
    [axes] = build_figure([("red", points[:3]), ("blue", points)]).axes
    _, trend_line, short_line = axes.lines
    left_x, right_x = (axes.transScale + axes.transLimits).transform(short_line.get_xydata())[[0, -1], 0]
    assert right_x - left_x > 0.15 and tuple(trend_line.get_xydata()[0]) == points[0]
    assert build_figure([("red", points[:50]), ("blue", points)]).axes[0].get_xscale() == "linear"


def test_extract_series_indexes_finite_values_by_reply_count():
    log = [
        {"validation": {"turns": 2.0, "dialogues": []}},
        {"loss": 3.0, "replies": 10},
        {"reward": 0.5, "replies": 30, "kl": float("nan"), "entropy": "high"},
        {"validation": {"turns": 3.0}},
    ]
    assert extract_series(log) == {
        "validation/turns": [(0, 2.0), (40, 3.0)],
        "loss": [(10, 3.0)],
        "replies": [(10, 10), (40, 30)],
        "reward": [(40, 0.5)],
    }


def test_moving_average_preserves_endpoints():
    assert compute_moving_average(np.array([0.0, 3, 9, 3]), 1).tolist() == [0, 12 / 3, 15 / 3, 3]


def test_negative_component_weight_inverts_metric_direction():
    descriptions = describe_components(resolve_reward("mmi * alive - 0.5 * question"))
    assert {name: metric.direction for name, metric in descriptions.items()} == {
        "mmi": 1,
        "alive": 1,
        "question": -1,
    }


def test_find_differing_settings_compares_options_by_key():
    settings = TrainSettings(options={"beta": 0.1, "size": 2})
    columns = [[settings], [replace(settings, options={"size": 2})]]
    assert find_differing_settings(columns) == {"options beta": ["0.1", "not set"]}
