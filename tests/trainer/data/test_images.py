"""Images as people really save them."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

from config.errors import StopError, UserError
from rollout.tokenizer import Tokenizer
from tests.support.launches import MODEL, job_of, verl_row, write_parquet
from tests.support.vision import noise, saved
from trainer.data.images import read_image
from trainer.data.splits import load_splits

PLAIN = noise(96, 64)


def prompts_of(tmp_path, model, rows, *overrides):
    file = write_parquet(tmp_path / "rows.parquet", rows) if isinstance(rows, list) else rows
    config = job_of(f"data.train_files={file}", f"{MODEL}.path={model}", *overrides)
    return load_splits(config, Tokenizer(model, config.model))[0]


def first_prompt(prompts):
    return prompts.prompts({0: 0}, [prompts[0]])[0]


def sideways(kind):
    (exif := Image.Exif())[0x0112] = 6
    return saved(PLAIN.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


@pytest.mark.parametrize(
    ("stored", "seen"),
    [
        (saved(PLAIN.convert("L")), PLAIN.convert("L")),
        (
            saved(Image.fromarray(np.asarray(PLAIN.convert("L")).astype(np.uint16) * 257)),
            PLAIN.convert("L"),
        ),
        (saved(PLAIN.quantize(), "GIF"), PLAIN),
        (saved(Image.new("RGBA", (96, 64))), Image.new("RGB", (96, 64), "white")),
        (saved(PLAIN.convert("CMYK"), "JPEG", quality=100), PLAIN),
        (sideways("JPEG"), PLAIN),
        (sideways("PNG"), PLAIN),
        (
            "data:image/webp;base64,"
            + base64.b64encode(saved(PLAIN, "WEBP", lossless=True)).decode(),
            PLAIN,
        ),
        ({"image": PLAIN}, PLAIN),
    ],
    ids=[
        "grey",
        "16 bits",
        "palette",
        "transparent",
        "CMYK",
        "turned JPEG",
        "turned PNG",
        "data URL",
        "PIL",
    ],
)
def test_kinds(stored, seen):
    image = read_image(stored, [])
    assert image.size == seen.size
    assert abs(np.asarray(image.decode(), float) - np.asarray(seen.convert("RGB"))).mean() < 4


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (3000, 2), (5, 900), (6000, 4000)])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_any_size_gives_the_tokens_that_were_counted(tmp_path, tiny_model, family, size):
    prompts = prompts_of(
        tmp_path,
        tiny_model(family),
        [verl_row("<image>") | {"images": [saved(noise(*size), "JPEG")]}],
    )
    [image_input] = (prompt := first_prompt(prompts)).image_inputs
    assert len(image_input.places) == (
        len(image_input.pixels) // 4 if image_input.grid else 4 * len(image_input.pixels)
    )
    assert prompts.sampled_lengths().tolist() == [len(prompt.token_ids)]


def test_bytes_paths_structs_and_parts_are_the_same_image(tmp_path, tiny_model):
    (tmp_path / "sub").mkdir()
    for name in ("a.png", "sub/b.png"):
        PLAIN.save(tmp_path / name)
    forms = ["a.png", ["b.png"], [f"file://{tmp_path}/a.png"], [{"bytes": None, "path": "a.png"}]]
    rows = [verl_row("<image>Q") | {"images": form} for form in forms]
    rows += [verl_row([{"type": "image", "image": "a.png"}, {"type": "text", "text": "Q"}])]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = tiny_model("qwen3_vl")
    prompts = prompts_of(tmp_path, model, tmp_path / "rows.jsonl", f"data.image_dir={tmp_path}/sub")
    built = prompts.prompts({row: row for row in range(5)}, [prompts[row] for row in range(5)])
    built += [
        first_prompt(
            prompts_of(
                tmp_path, model, [verl_row("<image>Q") | {"images": [{"bytes": saved(PLAIN)}]}]
            )
        )
    ]
    assert (
        len({(prompt.token_ids.tobytes(), prompt.image_inputs[0].digest) for prompt in built}) == 1
    )
    (tmp_path / "a.png").write_bytes(b"gone")
    with pytest.raises(StopError, match=r"rows\.jsonl, row 1, column images: it cannot be decoded"):
        first_prompt(prompts)


@pytest.mark.parametrize(
    ("text", "images", "cause"),
    [
        ("<image>", [saved(PLAIN)[:-40]], "image 1: it cannot be decoded"),
        (
            "<image><image>",
            [saved(PLAIN), saved(PLAIN, "JPEG")[:-200]],
            "image 2: it cannot be decoded",
        ),
        ("<image>", [b"<html>"], "no known format"),
        ("<image>", [saved(Image.new("1", (20000, 9000)))], "over 178,956,970 pixels"),
        ("<image><image>", [saved(PLAIN)], r"1 image\(s\), but the text has 2"),
        ("<image>", [], r"0 image\(s\), but the text has 1"),
        ("Q", [saved(PLAIN)], r"1 image\(s\), but the text has 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named(tmp_path, tiny_model, text, images, cause):
    rows = [verl_row("<image>") | {"images": [saved(PLAIN)]}, verl_row(text) | {"images": images}]
    with pytest.raises(UserError, match=rf"rows\.parquet, row 2, column images: .*{cause}"):
        prompts_of(tmp_path, tiny_model("qwen3_vl"), rows)


@pytest.mark.parametrize("side", ["left", "right", "middle"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_limits_count_image_tokens_and_cut_only_text(tmp_path, tiny_model, family, side):
    rows = [verl_row(f"{'a' * 9}<image>{'b' * 9}<image>{'c' * 9}") | {"images": [saved(PLAIN)] * 2}]
    model = tiny_model(family)
    prompts = prompts_of(tmp_path, model, rows)
    full, decode = first_prompt(prompts), prompts.tokenizer.backend.decode
    image = decode(full.token_ids).partition("a" * 9)[2].partition("b" * 9)[0]
    limit = len(full.token_ids) - 25
    with pytest.raises(UserError, match=f"with up to {limit + 25}"):
        prompts_of(tmp_path, model, rows, f"data.max_prompt_length={limit}")
    cut = first_prompt(
        prompts_of(
            tmp_path, model, rows, f"data.max_prompt_length={limit}", f"data.truncation={side}"
        )
    )
    assert (len(cut.token_ids), decode(cut.token_ids).count(image)) == (limit, 2)
    assert {*cut.token_ids[cut.image_inputs[1].places]} == {prompts.encoder.images.token_id}
    with pytest.raises(StopError, match="row 1: its images alone take"):
        prompts_of(tmp_path, model, rows, "data.max_prompt_length=9", f"data.truncation={side}")


@pytest.mark.parametrize(
    ("family", "bound", "tokens"),
    [
        ("qwen2_5_vl", "max_pixels=3136", 2),
        ("qwen2_5_vl", "min_pixels=60000", 88),
        ("idefics3", "max_pixels=1024", 4),
    ],
)
def test_bounds_on_pixels(tmp_path, tiny_model, family, bound, tokens):
    prompts = prompts_of(
        tmp_path,
        tiny_model(family),
        [verl_row("<image>") | {"images": [saved(PLAIN)]}],
        f"data.{bound}",
    )
    assert len(first_prompt(prompts).image_inputs[0].places) == tokens


def test_loading_holds_no_pixels(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("trainer.data.images.StoredImage.decode", None)
    rows = [verl_row("<image>") | {"images": [saved(PLAIN)]}] * 5
    assert (
        len(prompts_of(tmp_path, tiny_model("idefics3"), rows, "data.filter_overlong_prompts=true"))
        == 5
    )
