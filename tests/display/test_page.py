"""The page for reviewers in headless Chromium: it opens with the decision, and has all that a decision needs."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from certify.test_triage import clinic
from display.browser import NAMES, check_numbers
from toys import Model, data, loader, shortcut_model, shortcut_rows, trainer, watch

from lightning_selective import evaluate
from lightning_selective.cli import main
from lightning_selective.functional import selective_curves


def rows(seed=0, skill=(1.5, 1.5), size=4000):
    """Logits, targets and sites. ``skill`` is how far each site's classes lie from the decision threshold."""
    random = np.random.default_rng(seed)
    site, target = np.arange(size) % 2, np.arange(size) // 2 % 2
    logits = (2 * target - 1) * np.take(skill, site) + random.normal(size=size)
    return logits, target, pd.DataFrame({"site": np.take(["north", "south"], site)})


def read(page, report=None, **options):
    """Open the page, and return its headline and the terms beside it."""
    if report is not None:
        report.to_html("page.html", **options)
    page.goto(Path("page.html").resolve().as_uri())
    headline = page.locator("#decision h2").text_content()
    terms = zip(*(page.locator(f"#decision {tag}").all_text_contents() for tag in ("dt", "dd")), strict=True)
    return headline, dict(terms)


def bottom(page, selector):
    box = page.locator(selector).last.bounding_box()
    return box["y"] + box["height"]


def check_first_screen(page):
    assert page.locator("article .lead").count() == 3
    assert bottom(page, "#decision") < bottom(page, "article .status") < bottom(page, "article .lead") <= 720
    assert page.locator("#accuracy .plot").bounding_box()["y"] < 620


def test_a_repaired_and_certified_page_has_it_all(page):
    model, fitter = shortcut_model(), trainer(callback := watch(repair=True))
    fitter.validate(model, loader(*shortcut_rows(3000, 1), batch_size=1000), verbose=False)
    fitter.test(model, loader(*shortcut_rows(6000, 2), batch_size=1000), verbose=False)
    assert read(page, callback.report)[0] == "Do not ship"
    assert "repair=True" not in page.locator("main").inner_text()

    repaired = callback.report.second_opinion
    certificate = repaired.certify(accuracy=0.85)
    headline, terms = read(page, repaired)
    check_first_screen(page)
    assert headline.startswith("Ship") and terms["Promise"].startswith("At least 85% accuracy in every group")
    chance = float(re.match(r"Answer when .* of being right is above ([\d.]+\d)", terms["Rule"])[1])
    assert chance == pytest.approx(float(torch.tensor(certificate.threshold).sigmoid()), abs=1e-4)
    assert f"{1 - certificate.coverage:.1%} of the rows" in terms["Cost"]
    assert f"with {1 - min(certificate.group_coverage):.1%}" in terms["Cost"]
    before = callback.report.to_frame(certificate.coverage - 1e-10).accuracy.min()
    assert f"from {before:.1%} to {min(certificate.group_accuracy):.1%}" in terms["Repair (second opinion)"]
    page.expect(page.locator(".gain")).to_contain_text("class 1 (sensitivity)")
    assert not re.search(r"certify|repair=True", page.locator("article").inner_text())


def test_a_serious_finding_ships_only_under_a_certificate_that_covers_it(page):
    assert read(page, evaluate(*rows()))[0] == "Do not ship yet"
    logits, target, table = rows(skill=(2.5, 0.4))
    table.assign(z=logits, y=target).to_csv("rows.csv")
    command = ["audit", "rows.csv", "--logits", "z", "--target", "y", "--group", "site", "--html", "page.html"]
    assert main([*command, "--min-worst-accuracy", "0.5"]) == 0
    assert read(page)[0] == "Do not ship"
    for accuracy in ("0.6", "0.99"):  # the first is certified, with the gap still open
        assert main([*command, "--certify", accuracy]) == (0 if accuracy == "0.6" else 3)
        assert read(page)[0] == "Do not ship"
    assert main([*command, "--missed", "0.2", "--false-alarms", "0.2"]) == 0
    assert read(page)[0].startswith("Ship") and "Do not ship" not in page.locator("main").inner_text()


def test_a_comparison_and_a_check_are_on_the_page(page):
    rule = evaluate(*rows()).certify(accuracy=0.95)
    baseline, new = evaluate(*rows(1)), evaluate(*rows(1, skill=(1.5, 0.5)))
    headline, terms = read(page, new, baseline=baseline, rule=rule)
    assert headline == "Do not ship" and terms["Baseline"] == new.compare(baseline).lines[0]
    page.expect(page.locator("#decision")).to_contain_text(new.check(rule).broken[0])
    assert "broken" in page.locator("article .lead").last.text_content()
    page.expect(page.locator(".baseline")).to_contain_text("loses on site=south")

    headline, terms = read(page, baseline, rule=rule)
    chance = re.search(r"above ([\d.]+\d)", terms["Rule"])[1]
    assert headline == "Ship" and f"above {chance} " in rule.message
    assert "certify" not in page.locator("article").inner_text()
    answered = np.abs(rows(1)[0]) / 2 >= rule.threshold
    page.expect(page.locator("#coverage-value")).to_contain_text(f"{answered.mean():.1%}")


def test_a_users_confidence_keeps_its_units(page):
    confidence = np.arange(600) * 10.0
    report = evaluate(correct=(confidence > 2000) | (confidence % 20 > 0), confidence=confidence)
    threshold = report.certify(accuracy=0.95).threshold
    assert read(page, report)[1]["Rule"] == f"Answer when the confidence is at least {threshold}."


def test_each_share_of_a_triage_rule_names_its_base(page):
    logits, target, table = rows(skill=(1, 1))
    report = evaluate(logits, target, table)
    rule = report.triage(missed=0.05, false_alarms=0.05)
    headline, terms = read(page, report, triage=rule)
    assert headline == "Ship" and terms["Rule"].startswith("Clear the rows with a probability below")
    chance = 1 / (1 + np.exp(-logits))
    expected = {
        "rows reviewed": np.mean((chance >= rule.low) & (chance <= rule.high)),
        "positives missed": np.mean(chance[target == 1] < rule.low),
        "negatives flagged": np.mean(chance[target == 0] > rule.high),
    }
    header = page.locator(".triage thead th").all_text_contents()
    cells = page.locator(".triage tbody tr").first.locator("th, td").all_text_contents()
    for name, share in expected.items():
        assert cells[header.index(name)].endswith(f"({share:.1%})")
        assert f"{share:.1%} of the {name.split()[0]}" in terms["Cost"]
    assert "certify" not in page.locator("article").inner_text()


def test_fourteen_labels_on_a_screen_a_phone_and_paper(page):
    labels = [f"Finding number {number}" for number in range(14)]
    logits = np.stack([rows(number, (2, 2 - number / 7), 800)[0] for number in range(14)], 1)
    _, target, table = rows(size=800)
    report = evaluate(logits, np.stack([target] * 14, 1), table, labels=labels)
    assert read(page, report)[0] == "Do not ship"
    check_first_screen(page)
    page.locator("#label").select_option(labels[0])
    page.expect(page.locator("article")).to_have_class("ok")

    page.set_viewport_size({"width": 390, "height": 720})
    read(page)
    assert bottom(page, "article .lead") <= 720 and page.evaluate("document.documentElement.scrollWidth") <= 390

    page.set_viewport_size({"width": 700, "height": 1000})
    page.emulate_media(media="print")
    check_first_screen(page)
    page.expect(page.locator(".printed-label > h2:visible")).to_have_text(labels)
    page.expect(page.locator(".printed-label figcaption:visible", has_text="Sensitivity")).to_have_count(14)
    assert len(re.findall(rb"/Type /Page\b", page.pdf())) <= 10


def test_the_table_of_labels_names_the_group_that_loses_most(page):
    logits, target, table = rows(skill=(2, 0.2))
    logits = np.stack([rows()[0], logits - 0.8], 1)
    report = evaluate(logits, np.stack([target] * 2, 1), table, labels=["even", "uneven"])
    read(page, report)
    frame = report.labels["uneven"].to_frame()
    name = (frame.full_sensitivity - frame.sensitivity).idxmax()
    row = page.locator("#labels tbody tr", has_text="uneven")
    page.expect(row.locator(".group")).to_have_text(name)
    change = f"{frame.full_sensitivity[name]:.1%} to {frame.sensitivity[name]:.1%}"
    page.expect(row.locator(".of_group")).to_contain_text(change)


def test_the_report_is_self_contained(page):
    x, y, g = data(400)
    pd.DataFrame({"z": x[:, 1].double(), "y": y, "g": [NAMES[index] for index in g]}).to_parquet("<i>.parquet")
    assert (
        main(["audit", "<i>.parquet", "--logits", "z", "--target", "y", "--group", "g", "--html", "report.html"]) == 0
    )
    requests, curves = [], selective_curves(x[:, 1].double(), y, g, 4)
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.goto(Path("report.html").resolve().as_uri())
    check_numbers(page, page, curves, 40)
    page.locator("#coverage-slider").fill("149")
    check_numbers(page, page, curves, 50)
    page.expect(page.locator("h1")).to_contain_text("<i>.parquet")
    assert len(requests) == 1 and page.locator("figure").count() == 9


def test_the_report_says_passed_or_failed_and_opens_at_the_certified_point(page, capsys):
    x, y, g = data(4000)
    pd.DataFrame({"z": (x[:, 1] - x[:, 0]).double(), "y": y, "g": g}).to_csv("rows.csv")
    flags = [
        "audit",
        "rows.csv",
        "--logits",
        "z",
        "--target",
        "y",
        "--group",
        "g",
        "--group-weights",
        "9",
        "1",
        "1",
        "1",
    ]
    assert main([*flags, "--min-worst-accuracy", "0.99", "--max-gap", "0.5", "--html", "failed.html"]) == 3
    page.goto(Path("failed.html").resolve().as_uri())
    page.expect(page.locator("#outcome h2")).to_have_text("Release checks: failed")
    page.expect(page.locator("#outcome th")).to_have_text(["Missed", "Met"])
    capsys.readouterr()
    assert main([*flags, "--certify", "0.8", "--html", "passed.html", "--json"]) == 0
    certificate = json.loads(capsys.readouterr().out)["certificate"]
    page.goto(Path("passed.html").resolve().as_uri())
    page.expect(page.locator("#outcome h2")).to_have_text("Release checks: passed")
    page.expect(page.locator("#coverage-value")).to_contain_text("(certified)")
    kept = sum(int(text.replace(",", "")) for text in page.locator("td.kept").all_text_contents())
    assert kept == round(4000 * certificate["coverage"]) and page.locator("#accuracy path.mark").count() == 1
    assert page.locator("#facts .threshold").text_content() in certificate["message"]
    for part in (
        "rows.csv: logits 'z'",
        "4,000 rows counted",
        "population of 0 75.0%",
        "of these rows, unweighted",
        "equalized odds difference",
    ):
        page.expect(page.locator("main")).to_contain_text(part)
    page.emulate_media(media="print")
    assert page.evaluate("groups.scrollHeight <= groups.clientHeight && groups.scrollWidth <= groups.clientWidth")


def test_a_notebook_shows_the_report(page):
    trainer(callback := watch(group_names=NAMES)).test(Model(), loader(*data(400), batch_size=100), verbose=False)
    page.set_content(callback.report._repr_html_())
    check_numbers(page, page.frame_locator("iframe"), callback.curves, 40)


def test_a_page_with_labels_triage_and_found_groups_on_a_phone(page):
    (z, y, table), (other, other_y, _) = clinic(), clinic(seed=1)
    table["site"] = np.where(np.arange(3000) % 5, "north", NAMES[0])
    z = z - 2.5 * ((table.site != "north") & (y == 1)).to_numpy()
    labels = ["Edema", "<b>Mass"]
    report = evaluate(
        np.stack([other, z], 1), np.stack([other_y, y], 1), table[["sex", "old"]], table=table, labels=labels
    )
    rule, found = report.triage(missed=0.2, false_alarms=0.1, label=labels[1]), report.find_groups(label=labels[1])
    report.to_html("page.html", title="Chest <i>", triage=rule, found=found)
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(Path("page.html").resolve().as_uri())
    expect = page.expect
    expect(page.locator("h1")).to_have_text("Chest <i>")
    expect(page.locator("#outcome h2")).to_have_text("Release checks: passed with reservations")
    expect(page.locator("#reservations")).to_contain_text("were not checked: Edema")
    expect(page.locator("#reservations")).to_contain_text(f"no limit covers: class 1 with site = {NAMES[0]}")
    expect(page.locator(".triage tbody tr").first.locator("td").nth(2)).to_contain_text(
        f"{rule.groups[0].rows.reviewed:,}"
    )
    expect(page.locator(".found")).to_contain_text(f"site = {NAMES[0]}")
    parity = float(report.labels[labels[1]].criteria["demographic_parity_difference"])
    expect(page.locator("#criteria tbody tr").first).to_contain_text(f"{parity:.3f}")
    assert not page.locator("img").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_page_without_rows_or_without_results_ships_nothing(page):
    trainer(callback := watch(exact=False)).test(Model(), loader(*data(400)), verbose=False)
    headline, terms = read(page, callback.report)
    assert headline.startswith("Do not ship") and not terms
    x, y, g = data(40)
    with pytest.warns(UserWarning, match="NaN"):
        trainer(callback := watch()).test(Model(), loader(x * torch.nan, y, g), verbose=False)
    assert read(page, callback.report) == ("Do not ship", {})
    page.expect(page.locator("#decision")).to_contain_text("NaN")
