import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lm.metrics import paired_interval, score_entities
from lm.metrics.entities import SCHEMES, find_entities, find_scheme, in_scheme

TAGS = st.sampled_from(["O", *(f"{mark}-{kind}" for mark in "BIES" for kind in ("X", "a-b"))])
PAIRS = st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=8), min_size=1, max_size=5)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
@given(PAIRS)
def test_f1_equals_seqevals_even_on_ill_formed_tags(pairs):
    seqeval = pytest.importorskip("seqeval.metrics")
    true, predicted = ([[pair[side] for pair in row] for row in pairs] for side in (0, 1))
    true[0][0] = "B-X"  # Its report needs an entity.
    overall, kinds = score_entities(true, predicted)
    report = seqeval.classification_report(true, predicted, output_dict=True)
    assert set(kinds) == {name for name in report if not name.endswith(" avg")}
    for name, ours in {**kinds, "micro avg": overall}.items():
        theirs = [report[name][key] for key in ("precision", "recall", "f1-score", "support")]
        assert [ours.precision, ours.recall, ours.f1, ours.support] == pytest.approx(theirs)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
@given(PAIRS, st.sampled_from(["BMESO", "BILUO", "BMEWO", "bieso", "BIES0"]))
def test_other_marks_count_as_seqeval_counts_bioes(pairs, marks):
    seqeval = pytest.importorskip("seqeval.metrics")
    sides = [[[pair[side] for pair in row] for row in pairs] for side in (0, 1)]
    respelt = [[[marks["BIESO".index(t[0])] + t[1:] for t in row] for row in s] for s in sides]
    assert score_entities(*respelt).overall.f1 == pytest.approx(seqeval.f1_score(*sides))


@pytest.mark.parametrize(
    "tags", ["B-A I-A 0 O", "B_A I_A O", "A-B A-I -", "b-A i-A o", "B-A I-A O [PAD] X", "B M E S"]
)
def test_other_spellings_still_mark_entities(tags):
    assert find_scheme([tags.split()])
    assert find_entities(tags.split())[0] in [("A", 0, 2), ("", 0, 3)]


def test_an_entity_is_right_only_with_its_kind_and_both_ends():
    true = [["B-A", "I-A", "O", "B-B"], ["B-A"], ["B-A", "I-A"]]
    predicted = [["B-A", "I-A", "O", "B-A"], ["I-A"], ["B-A", "B-A"]]
    overall = score_entities(true, predicted).overall
    assert (overall.precision, overall.recall) == (2 / 5, 2 / 4)


@pytest.mark.parametrize(
    ("scheme", "written"),
    [
        ("BIO", "B-A I-A I-A B-A O B-B B-A"),
        ("IOB1", "I-A I-A I-A B-A O I-B I-A"),
        ("BIOES", "B-A I-A E-A S-A O S-B S-A"),
        ("BILOU", "B-A I-A L-A U-A O U-B U-A"),
        ("BMES", "B-A M-A E-A S-A O S-B S-A"),
        ("BMEWO", "B-A M-A E-A W-A O W-B W-A"),
    ],
)
def test_each_scheme_is_written_and_recognised(scheme, written):
    assert in_scheme(["B-A", "I-A", "I-A", "B-A", "O", "B-B", "B-A"], scheme) == written.split()
    assert find_scheme([written.split()]) == scheme


@given(st.lists(TAGS, max_size=10), st.sampled_from(list(SCHEMES)))
def test_no_scheme_changes_the_entities(tags, scheme):
    assert find_entities(in_scheme(tags, scheme)) == find_entities(tags)


@pytest.mark.parametrize("tags", ["NOUN VERB", "IN -LRB- O", "S B E", "B-A NOUN", "0 1 2", "0"])
def test_other_tags_mark_no_entities(tags):
    assert find_scheme([tags.split()]) == ""


def test_the_interval_over_seeds_is_that_of_a_paired_t_test():
    baseline, other = [0.70, 0.74, 0.69], [0.80, 0.81, 0.82]
    expected = stats.ttest_rel(other, baseline).confidence_interval()
    assert paired_interval(baseline, other) == pytest.approx(tuple(expected))
