import html
import re

import pytest

import ndg_rl
from ndg_rl.evaluation.consistency import DEFAULT_QUESTION_PAIRS
from ndg_rl.evaluation.judging import Pair, judge, shuffle_pairs
from ndg_rl.evaluation.verdicts import tally

VISIBLE_PAIR_SELECTOR = ".pair:not([hidden])"
READY_SELECTOR = "#left:enabled"


def echo_uppercase(histories):
    return [history[-1].upper() for history in histories]


def echo_lowercase(histories):
    return [history[-1].lower() for history in histories]


@pytest.fixture
def options(tiny_model, tmp_path):
    (tmp_path / "openers.txt").write_text("One?\nTwo?\nThree?\nFour?\nFive?\n6?\n")
    return {"out": tmp_path / "judge.html", "model": tiny_model, "data": tmp_path / "openers.txt"}


def parse_card_texts(page_path):
    """Return the texts of the left and right cards of each pair in the HTML file `page_path`."""
    return [
        [
            [*map(html.unescape, re.findall(r'dir="auto">(.*?)</span>', card))]
            for card in pair.partition("</section>")[0].split("<h2>")[1:]
        ]
        for pair in page_path.read_text().split('<section class="pair"')[1:]
    ]


@pytest.fixture(scope="module")
def judging_page_path(tiny_model, tmp_path_factory):
    """The path of a judging page with five pairs. One pair is long, and all contain a long word."""
    directory = tmp_path_factory.mktemp("judge")
    openers = ["One", "Two", "Three", "Four", "Five " + "and more " * 150]
    (directory / "openers.txt").write_text(
        "".join(f"{opener} Internationalization?\n" for opener in openers) + "6?\n"
    )
    judge(
        echo_uppercase,
        echo_lowercase,
        directory / "judge.html",
        model=tiny_model,
        data=directory / "openers.txt",
    )
    return directory / "judge.html"


@pytest.fixture
def page(judging_page_path, browser):
    """The browser with the judging page open, and no stored judging session."""
    browser.open_file(judging_page_path)
    browser.wait_for_selector(READY_SELECTOR)
    yield browser
    assert (browser.requested_urls, browser.error_events) == ([judging_page_path.as_uri()], [])
    browser.evaluate_script(
        "localStorage.clear(), history.replaceState(null, ''), isStorageUnavailable = false"
    )
    browser.resize_viewport(1240, 900)


def disable_debounce(page):
    """Make `setTimeout` synchronous in `page`, which removes the debounce delay after each verdict."""
    page.evaluate_script("window.setTimeout = (callback) => callback()")


def reload_session_picker(page):
    page.reload_page()
    page.wait_for_selector("#session-picker:not([hidden])")
    disable_debounce(page)


def vote_on_uppercase(page, is_winner=True):
    is_left_uppercase = page.get_texts(f"{VISIBLE_PAIR_SELECTOR} .agent")[0].isupper()
    page.click_element("#left" if is_left_uppercase == is_winner else "#right")


def scroll_through_pair(page):
    while page.get_visible_texts("#more"):
        page.click_element("#more")
        page.evaluate_script("dispatchEvent(new Event('scroll'))")


def get_status(page):
    return [text for text in page.get_texts("#status span") if text]


def test_judging_page_restores_and_saves_verdicts_after_reload(page, tmp_path):
    disable_debounce(page)
    vote_on_uppercase(page)
    vote_on_uppercase(page, is_winner=False)
    partial_file, third_pair = (
        page.download_file("#save", tmp_path / "early"),
        page.get_texts(VISIBLE_PAIR_SELECTOR),
    )
    reload_session_picker(page)
    page.click_element("#sessions button")
    assert (page.get_texts(VISIBLE_PAIR_SELECTOR), get_status(page)) == (
        third_pair,
        ["2 of 5 judged", f"look for {partial_file.name}"],
    )
    page.click_element("#back")
    assert len(page.get_texts('[aria-pressed="true"]')) == 1
    vote_on_uppercase(page)
    assert get_status(page) == ["2 of 5 judged", "1 unsaved"]
    page.press_key("2")
    vote_on_uppercase(page)
    vote_on_uppercase(page, is_winner=False)
    assert page.get_texts(VISIBLE_PAIR_SELECTOR) == [] and page.get_visible_texts("#finished")

    [result] = tally([page.download_file("#save", tmp_path / "late"), partial_file])
    assert (result.agent, result.opponent, result.judges) == ("echo_uppercase", "echo_lowercase", 1)
    assert (result.win, result.lose, result.tie, result.identical, result.gain.value) == (3, 1, 1, 1, 0.5)


def test_judging_page_debounces_repeated_verdict_input(page):
    def get_verdicts():
        page.wait_for_selector(READY_SELECTOR)
        return page.evaluate_script("state.verdicts.filter(Boolean)")

    # Simulate a double tap or key bounce: simultaneous events, none of which has a click count of 2.
    page.evaluate_script("left.click(), left.click(), document.onkeydown({key: '3'})")
    assert get_verdicts() == ["left"]
    page.click_element("#right")
    assert get_verdicts() == ["left", "right"]
    page.click_element("#right", click_count=2)
    page.press_key(" ")
    page.press_key("\r")
    assert get_verdicts() == ["left", "right"]
    page.evaluate_script("tie.focus()")
    page.press_key(" ")
    assert get_verdicts() == ["left", "right", "tie"]
    page.press_key(" ")
    assert get_verdicts() == ["left", "right", "tie"]


def test_judging_page_keeps_separate_sessions_per_judge(page, tmp_path):
    disable_debounce(page)
    vote_on_uppercase(page)
    vote_on_uppercase(page)
    page.evaluate_script("history.replaceState(null, '')")  # Simulate a new tab.
    reload_session_picker(page)
    page.press_key("1")
    assert page.get_texts(VISIBLE_PAIR_SELECTOR) == [] and page.get_texts("#sessions button")[0].endswith(
        "2 judged, 2 unsaved"
    )
    page.click_element("#new")
    assert (page.get_texts("#position"), get_status(page)) == (["Pair 1 of 5"], ["0 of 5 judged"])
    vote_on_uppercase(page, is_winner=False)
    second_file = page.download_file("#save", tmp_path)
    page.click_element("#change")
    page.click_element("#sessions button:first-child")
    [result] = tally([page.download_file("#save", tmp_path), second_file])
    assert (result.judges, result.win, result.lose) == (2, 2, 1)


def test_judging_page_lists_and_revisits_skipped_pairs(page):
    disable_debounce(page)
    for button in ("#tie", "#next", "#tie", "#next", "#tie"):
        page.click_element(button)
    assert get_status(page) == ["3 of 5 judged", "2 skipped", "3 unsaved"]
    assert (
        page.get_visible_texts("#skipped-pairs span") == ["Skipped pairs: 2, 4."]
        and len(page.get_texts("#marks .skipped")) == 2
    )
    page.click_element("#revisit")
    for pair_number in (2, 4):
        assert page.get_texts("#position") == [f"Pair {pair_number} of 5"]
        page.press_key("2")
    assert get_status(page) == ["5 of 5 judged", "5 unsaved"] and not page.get_visible_texts("#skipped-pairs")


def test_judging_page_warns_on_unload_if_storage_is_unavailable(page):
    unload_script = "!dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    disable_debounce(page)
    page.press_key("1")
    assert not page.evaluate_script(unload_script) and not page.get_visible_texts("#storage-warning")
    page.evaluate_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    page.press_key("1")
    assert page.evaluate_script(unload_script) and page.get_visible_texts("#storage-warning")


def test_mobile_layout_has_no_split_words_or_layout_shift(page):
    split_words_script = """
        [...document.querySelectorAll(".pair:not([hidden]) .utterance")].flatMap(({firstChild: text}) =>
        [...text.data.matchAll(/\\S+/g)].filter((word) => {
            const range = new Range();
            range.setStart(text, word.index), range.setEnd(text, word.index + word[0].length);
            return range.getClientRects().length > 1;
        }).map(String))"""
    overflow_script = (
        "[...document.querySelectorAll('html, footer button')].filter(e => e.scrollWidth > e.clientWidth)"
    )
    page.resize_viewport(360, 640)
    disable_debounce(page)
    button_boxes = []
    for button in ("#left", "#next", "#tie", "#right", "#next", "#back"):
        button_boxes.append(
            [page.get_bounding_box(f"#{name}") for name in ("left", "tie", "right", "back", "next", "save")]
        )
        assert (
            page.evaluate_script(split_words_script) == []
            and page.evaluate_script(f"{overflow_script}.map(e => e.id)") == []
        )
        scroll_through_pair(page)
        page.click_element(button)
    assert button_boxes == [button_boxes[0]] * 6 and button_boxes[0][-1]["bottom"] <= 640


def test_denied_download_is_not_reported_as_saved(page):
    disable_debounce(page)
    page.press_key("1")
    page.send_command("Browser.setDownloadBehavior", behavior="deny", eventsEnabled=True)
    page.click_element("#save")
    name = page.wait_for_event("Browser.downloadWillBegin")["params"]["suggestedFilename"]
    assert get_status(page) == ["1 of 5 judged", f"look for {name}"] and page.get_texts("#save:enabled")


def test_navigation_double_click_moves_by_one_pair(page):
    page.evaluate_script("next.click(), next.click()")
    assert page.get_texts("#position") == ["Pair 2 of 5"]
    page.wait_for_selector("#next:enabled")
    disable_debounce(page)
    for button, expected in (("#next", "Pair 3 of 5"), ("#back", "Pair 2 of 5")):
        page.click_element(button)
        page.click_element(button, click_count=2)
        assert page.get_texts("#position") == [expected]


def test_mobile_verdict_requires_scrolling_through_both_dialogues(options, browser):
    judge(echo_uppercase, echo_lowercase, kind="dialogues", **options)
    browser.resize_viewport(360, 640)
    browser.open_file(options["out"])
    browser.wait_for_selector(VISIBLE_PAIR_SELECTOR)
    disable_debounce(browser)
    for judged_count in range(2):
        scroll_hint_box, second_card_selector = (
            browser.get_bounding_box("#more"),
            f"{VISIBLE_PAIR_SELECTOR} .card:last-child",
        )
        assert (
            browser.get_bounding_box(second_card_selector)["bottom"] > 640
            and 0 < scroll_hint_box["top"] < scroll_hint_box["bottom"] < 640
        )
        browser.press_key("1")
        browser.click_element("#left")
        assert get_status(browser)[0] == f"{judged_count} of 5 judged"
        scroll_through_pair(browser)
        assert (
            browser.get_bounding_box(second_card_selector)["bottom"]
            <= browser.get_bounding_box("footer")["top"] + 1
        )
        browser.evaluate_script("scrollTo(0, 0), dispatchEvent(new Event('scroll'))")
        browser.click_element("#left")
    assert get_status(browser)[0] == "2 of 5 judged" and not browser.error_events
    browser.evaluate_script("localStorage.clear()")
    browser.resize_viewport(1240, 900)


def test_judging_page_escapes_markup_in_utterances(options, browser, markup):
    judge(lambda histories: [markup + "\x1b[2J\u202e\ud800"] * len(histories), echo_lowercase, **options)
    browser.open_file(options["out"])
    browser.wait_for_selector(VISIBLE_PAIR_SELECTOR)
    assert any(
        text.startswith(markup + r"\x1b[2J\u202e")
        for text in browser.get_texts(f"{VISIBLE_PAIR_SELECTOR} .utterance")
    )
    assert (
        len(browser.requested_urls),
        browser.error_events,
        browser.evaluate_script("document.images.length"),
    ) == (
        1,
        [],
        0,
    )


def test_page_source_omits_agent_names_and_key_matches_sides(options):
    key = judge(echo_uppercase, echo_lowercase, **options)
    assert not re.search(r"\b(echo_uppercase|echo_lowercase|first_is_left)\b", options["out"].read_text())
    assert tuple(left[1].isupper() for left, _ in parse_card_texts(options["out"])) == key.first_is_left


def test_shuffle_pairs_balances_sides_and_permutes_order():
    pairs = [Pair((str(pair_index),), [["first"]], [["second"]]) for pair_index in range(20)]
    shuffled_pairs, first_is_left = shuffle_pairs(pairs, seed=0)
    assert sum(first_is_left) == 10
    order = [int(pair.messages[0]) for pair in shuffled_pairs]
    assert order != sorted(order) == list(range(20))
    assert shuffle_pairs(pairs, seed=0)[1] == first_is_left != shuffle_pairs(pairs, seed=1)[1]


def test_judged_dialogues_have_equal_length_despite_dull_replies(options):
    judge(lambda histories: [""] * len(histories), "supervised", kind="dialogues", turns=3, **options)
    assert [[len(side) for side in pair] for pair in parse_card_texts(options["out"])] == [[4, 4]] * 6


def test_persona_pairs_show_two_answers_of_one_speaker(tiny_model, tmp_path):
    page_path = tmp_path / "judge.html"
    key = judge(tiny_model, echo_uppercase, page_path, kind="personas", count=7)
    agent = ndg_rl.load_agent(tiny_model, decode="greedy")
    assert len(key.first_is_left) == 7
    for pair, is_left in zip(parse_card_texts(page_path), key.first_is_left, strict=True):
        agent_texts = pair[not is_left]
        assert tuple(agent_texts[::2]) in [questions[:2] for questions in DEFAULT_QUESTION_PAIRS]
        assert agent_texts[1::2] in [
            agent.reply([[agent_texts[0]], [agent_texts[2]]], name) for name in ("ann", "bob", "cy")
        ]


def test_judge_command_resolves_supervised_and_rejects_invalid_arguments(tiny_model, tmp_path, ndg):
    page_path = tmp_path / "judge.html"
    assert ndg("judge", "supervised@sample", tiny_model, "--out", page_path, "--count", 12)[0] == 0
    assert parse_card_texts(page_path)
    for arguments, message in [
        (["supervised", tiny_model, "--overwrite"], "gave identical replies"),
        (["supervised", tiny_model], "--overwrite"),
        (["nowhere", tiny_model, "--overwrite"], "no agent at nowhere"),
        (["beam", tiny_model, "--overwrite", "--questions", "q.tsv"], "--kind personas"),
        (["beam", tiny_model, "--overwrite", "--kind", "personas", "--questions", "q.tsv"], "q.tsv"),
    ]:
        status, _, error = ndg("judge", *arguments, "--out", page_path)
        assert status == 1 and message in error, arguments
