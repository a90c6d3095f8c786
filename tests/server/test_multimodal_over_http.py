"""Ordinary files, and bad ones, through the real server."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.multimodal import IMAGE, VIDEO, noise, write_multimodal_checkpoint
from tests.oracle import FLOAT32_LIMIT
from vllm_ironwood.cli.demo import local_server, loopback

FPS = 2
ORIENTATION = 0x0112

pytestmark = pytest.mark.thorough


def write_deciding_checkpoint(folder):
    """vLLM offers its decision routes only if each label is one token."""
    checkpoint = write_multimodal_checkpoint(folder)
    tokenizer = checkpoint.folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('" willow"', '"yes"').replace('" wind"', '"no"'))
    return checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_deciding_checkpoint(tmp_path_factory.mktemp("multimodal"))


@pytest.fixture(scope="module")
def url(checkpoint, tmp_path_factory):
    flags = "-tp 2 --dtype float32 --max-num-seqs 4 --max-num-batched-tokens 16 --limit-mm-per-prompt.image 2"
    with local_server(
        checkpoint.folder, [*flags.split(), "--trust-request-mm-kwargs"], log=tmp_path_factory.mktemp("server") / "log"
    ) as url:
        yield url


@pytest.fixture
def chat(url):
    def chat(*parts, **changes):
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 5, "temperature": 0}
        body |= {"ignore_eos": True, "logprobs": True, "return_token_ids": True} | changes
        return loopback().post(f"{url}/v1/chat/completions", json=body, timeout=300)

    return chat


def attached(content, kind):
    field = f"{kind.partition('/')[0]}_url"
    return {"type": field, field: {"url": f"data:{kind};base64,{base64.b64encode(content).decode()}"}}


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def error(checkpoint, response, text, **media):
    assert response.ok, response.text
    (choice,) = response.json()["choices"]
    reported = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return checkpoint.error(text, response.json()["prompt_token_ids"], choice["token_ids"], reported, **media)


def film(path, rng, count):
    """Return an MP4 file's bytes, and its frames as they decode."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), FPS, (128, 96))
    for _ in range(count):
        writer.write(np.asarray(noise(rng, 128, 96)))
    writer.release()
    reader = cv2.VideoCapture(str(path))
    return path.read_bytes(), np.stack([reader.read()[1][..., ::-1] for _ in range(count)])


def files():
    """By name: the type, the bytes, and what a person would see."""
    rng = np.random.default_rng(0)
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    turned = saved(noise(rng, 160, 96), "jpeg", exif=exif)
    webp = saved(noise(rng, 96, 96), "webp")
    clear = np.array(noise(rng, 96, 64).convert("RGBA"))
    clear[:, :40, 3] = 0
    on_white = Image.fromarray(np.where(clear[..., 3:], clear[..., :3], np.uint8(255)))
    plain = {"grey": noise(rng, 64, 96).convert("L"), "thin": noise(rng, 600, 4), "small": noise(rng, 1, 1)}
    return {
        "turned": ("jpeg", turned, Image.open(io.BytesIO(turned)).transpose(Image.Transpose.ROTATE_270)),
        "alpha": ("png", saved(Image.fromarray(clear), "png"), on_white),
        "webp": ("webp", webp, Image.open(io.BytesIO(webp))),
        **{name: ("png", saved(image, "png"), image.convert("RGB")) for name, image in plain.items()},
    }


@pytest.mark.parametrize("name", files())
def test_an_ordinary_image_is_seen_as_a_person_would_see_it(chat, checkpoint, name):
    kind, content, seen = files()[name]
    assert error(checkpoint, chat(attached(content, f"image/{kind}")), IMAGE, images=[seen]) < FLOAT32_LIMIT


def test_a_video_of_an_odd_length_matches_transformers_beside_an_image_and_a_text(chat, checkpoint, tmp_path):
    rng = np.random.default_rng(0)
    (content, frames) = film(tmp_path / "film.mp4", rng, 5)
    image = noise(rng, 64, 160)
    video = {"videos": [frames], "video_metadata": [{"total_num_frames": 5, "fps": FPS, "duration": 5 / FPS}]}
    clip = attached(content, "video/mp4")
    image_part = attached(saved(image, "png"), "image/png")
    words = " oak"
    text = {"type": "text", "text": words}
    cases = [
        ([clip, text], VIDEO + words, video),
        ([image_part, text, clip], IMAGE + words + VIDEO, video | {"images": [image]}),
        ([text], words, {}),
    ]
    with ThreadPoolExecutor(len(cases)) as clients:
        responses = list(clients.map(lambda case: chat(*case[0]), cases))
    for response, (_, prompt, media) in zip(responses, cases, strict=True):
        assert error(checkpoint, response, prompt, **media) < FLOAT32_LIMIT


def test_bad_images_and_videos_get_400_while_a_good_request_goes_on(chat, checkpoint, tmp_path):
    rng = np.random.default_rng(1)
    content = saved(image := noise(rng, 96, 96), "png")
    clip = film(tmp_path / "film.mp4", rng, 4)[0]
    image_part = attached(content, "image/png")
    bad = {
        "cut short": ([attached(content[:2000], "image/png")], {}),
        "no image": ([attached(b"words", "image/png")], {}),
        "a video cut short": ([attached(clip[:2000], "video/mp4")], {}),
        "too many": ([image_part] * 3, {}),
        "too many pixels": ([attached(saved(Image.new("1", (14000, 14000)), "png"), "image/png")], {}),
        "too many tokens": ([image_part], {"mm_processor_kwargs": {"min_pixels": 2**23, "max_pixels": 2**24}}),
        "other patches": ([image_part], {"mm_processor_kwargs": {"temporal_patch_size": 1}}),
    }
    with ThreadPoolExecutor(1) as client:
        good = client.submit(chat, image_part, max_tokens=60)
        refusals = {name: chat(*parts, **changes) for name, (parts, changes) in bad.items()}
    assert {name: refusal.status_code for name, refusal in refusals.items()} == dict.fromkeys(bad, 400)
    assert "is not cut into this model's patches" in refusals["other patches"].text
    assert error(checkpoint, good.result(), IMAGE, images=[image]) < FLOAT32_LIMIT


def test_the_decision_routes_which_vllm_offers_only_with_a_vision_tower_answer(url, checkpoint):
    question = {"type": "predicate", "instructions": "Is it?"}
    body = {"model": str(checkpoint.folder), "input": "a", "questions": [question]}
    response = loopback().post(f"{url}/v1/decisions", json=body, timeout=300)
    assert response.ok, response.text
    assert 0 < response.json()["answers"][0]["probability"] < 1
