"""The names of runs, their seeds, and what differs between them."""

from dataclasses import replace

from tests.support.comparisons import REWARD, record, recorded_run
from tests.support.launches import ACTOR, MODEL
from tests.support.runs import write_run
from trainer.monitoring.comparison.compare import Comparison
from trainer.monitoring.metrics_file import append_line
from trainer.storage.provenance import TANDEM, read_provenance, write_provenance
from trainer.storage.run_folder import RunFolder

LR = f"{ACTOR}.optim.lr"


def test_runs_with_other_reward_code_are_not_said_to_differ_only_in_saving(tmp_path):
    first = recorded_run(tmp_path / "a", code="def f(text):\n    return text == truth\n")
    code = "def f(text):\n    return '<b>' in text\n"
    second = recorded_run(tmp_path / "b", "trainer.save_freq=5", f"{LR}=1e-6", code=code)
    comparison = Comparison.of([first, second])
    assert [name[:5] for name in comparison.runs] == ["code=", "code="]
    assert comparison.headlines()[0] == (
        f"The runs differ in: code (score.py); {REWARD}; 1 setting(s) that cannot change what is "
        "learnt."
    )
    page = comparison.section()
    parts = [
        "-    return text == truth",
        "+    return &#39;&lt;b&gt;",
        "cannot change what is learnt <",
    ]
    places = [page.index(part) for part in (*parts, "<td>trainer.save_freq")]
    assert places == sorted(places)


def test_a_moved_file_is_no_difference_and_other_data_is_one(tmp_path):
    first, moved = recorded_run(tmp_path / "a"), recorded_run(tmp_path / "b", "trainer.save_freq=5")
    comparison = Comparison.of([first, moved])
    assert [*comparison.runs] == ["save_freq=null", "save_freq=5"]
    assert "Their code is the same." in comparison.section()
    other = recorded_run(tmp_path / "c", "data.train_files=hard.parquet", data="1")
    comparison = Comparison.of([first, other])
    assert [*comparison.runs] == ["data=train.parquet", "data=hard.parquet"]
    assert "data or weights (training); data.train_files" in comparison.headlines()[0]


def test_seeds_become_one_curve_unless_more_differs(tmp_path):
    runs = [
        recorded_run(tmp_path / f"{lr}_{seed}", f"{LR}={lr}", f"trainer.seed={seed}")
        for lr, seed in [(0.1, 1), (0.1, 2), (0.2, 1), (0.2, 2), (0.3, 1)]
    ]
    comparison = Comparison.of(runs)
    assert comparison.curves == {
        "lr=0.1 (2 seeds)": ["lr=0.1 seed=1", "lr=0.1 seed=2"],
        "lr=0.2 (2 seeds)": ["lr=0.2 seed=1", "lr=0.2 seed=2"],
        "lr=0.3": ["lr=0.3"],
    }
    assert [run.folder for run in comparison.runs.values()] == runs and "lowest" in comparison.band
    rewound = recorded_run(
        tmp_path / "rewound",
        f"{LR}=0.1",
        "trainer.seed=5",
        "trainer.resume_from_path=rewound/global_step_3",
    )
    assert Comparison.of([runs[0], rewound]).curves == {"2 seeds": ["seed=1", "seed=5"]}
    edited = recorded_run(tmp_path / "edited", f"{LR}=0.1", "trainer.seed=3", code="score = 2")
    repeated = recorded_run(tmp_path / "repeated", f"{LR}=0.1", "trainer.seed=1")
    resumed = recorded_run(tmp_path / "resumed", f"{LR}=0.1", "trainer.seed=4", code="score = 0")
    record(resumed, [f"{LR}=0.1", "trainer.seed=4"], "score = 1\n", step=7)
    append_line(resumed / "metrics.jsonl", 8, {"loss": 1})
    for other in (edited, repeated, resumed):
        comparison = Comparison.of([runs[0], other])
        assert len(comparison.curves) == 2 and not comparison.band
    assert (
        comparison.headlines()[-1]
        == "After step 7, seed=4 changed_at=7 has changed: code (score.py)."
    )
    assert "After step 7" in comparison.section() and "-score = 0" in comparison.section()


def test_a_resume_counts_only_once_it_has_taken_a_step(tmp_path):
    runs = [recorded_run(tmp_path / name, steps={7: {"loss": 1}}) for name in "ab"]
    before = Comparison.of(runs).headlines()
    changed = [f"{LR}=0.1", f"trainer.default_local_dir={runs[1]}"]
    with RunFolder(record(runs[1], changed, "score = 2\n", step=7)) as folder:
        folder.rewind(7, "run0")
    assert Comparison.of(runs).headlines() == before
    append_line(folder.metrics, 8, {"loss": 1})
    assert all("code (score.py)" in line and LR in line for line in Comparison.of(runs).headlines())


def test_uncommitted_changes_of_tandem_are_said_to_be_unknown(tmp_path):
    runs = [recorded_run(tmp_path / name) for name in "ab"]
    assert "uncommitted" not in str(Comparison.of(runs).headlines())
    (start,) = read_provenance(runs[1])
    edited = replace(start.commits[TANDEM], is_dirty=True)
    write_provenance(runs[1], [replace(start, commits={TANDEM: edited})])
    assert "Tandem itself had uncommitted changes" in Comparison.of(runs).headlines()[-1]


def test_names_stay_short_and_unique(tmp_path):
    many = [f"{LR}=1", f"{ACTOR}.grad_clip=2", "data.shuffle=false", "algorithm.gamma=0.5"]
    overrides = {
        "a": [f"{MODEL}.path=/models/small/final"],
        "b": [f"{MODEL}.path=/models/large/final", *many],
        "c": [f"{MODEL}.path=/models/large/final", *many],
    }
    runs = [recorded_run(tmp_path / name, *own) for name, own in overrides.items()]
    first, *others = Comparison.of(runs).runs
    assert first == "shuffle=true (+4 more)"
    assert others == [f"shuffle=false (+4 more) [{folder}]" for folder in "bc"]
    assert [*Comparison.of(runs[1:]).runs] == ["b", "c"]
    large = recorded_run(tmp_path / "d", overrides["b"][0])
    names = [*Comparison.of([runs[0], large]).runs]
    assert names == ["model.path=small/final", "model.path=large/final"]


def test_of_runs_without_a_record_the_report_says_that_it_cannot_tell(tmp_path):
    write_run(tmp_path / "a", {})
    write_run(tmp_path / "b", {}, "trainer.save_freq=5")
    (tmp_path / "b/provenance.json").write_text('{"format": 1, "starts": [{')
    comparison = Comparison.of([tmp_path])
    assert [*comparison.runs] == ["a", "b"]
    assert sum("cannot tell" in line for line in comparison.headlines()) == 1
    assert "cannot tell" in comparison.section() and "is the same" not in comparison.section()
