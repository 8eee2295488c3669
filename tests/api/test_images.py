"""A row with images equals the model's own forward on what its processor makes of that row alone."""

import base64
import io
import struct
import zlib
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import COMMON, EXACT, MODERN, byte_tokenizer, real_tokenizer, said, tiny, worst, write_lines

import hookscope
from hookscope import HookscopeError

pytestmark = pytest.mark.skipif(transformers.__version__ < "5", reason="the configs are those of version 5")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = [
    Image.fromarray(np.random.default_rng(n).integers(0, 255, (56, 56 + 28 * n, 3), np.uint8)) for n in range(3)
]
TEXT = COMMON | MODERN | {"vocab_size": 270, "head_dim": 8}


def with_image_tokens(placeholder, **names):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(names.values())})
    for name, token in names.items():
        vars(tokenizer).update({name: token, f"{name}_id": tokenizer.convert_tokens_to_ids(token)})
    template = (
        "<s>{% for turn in messages %}[{{ turn.role[0] }}]{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for part in turn.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>"
        "{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
    )
    return tokenizer, template.replace("IMAGE", placeholder)


def qwen():
    names = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "vision_start_token": "<|vision_start|>"}
    tokenizer, template = with_image_tokens("<|vision_start|><|image_pad|>", **names)
    parts = transformers.Qwen2VLImageProcessorPil(), tokenizer, None  # that for videos needs torchvision
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | rope, vision_config=vision | {"initializer_range": 0.15}, **ids
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config), transformers.Qwen2_5_VLProcessor(
        *parts, chat_template=template
    )


def gemma():
    tokenizer, template = with_image_tokens("<boi>", image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 28, "width": 28})
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = TEXT | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 28, "patch_size": 7},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return model, transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=4)


@pytest.fixture(params=[qwen, gemma], scope="module")
def seeing(request):
    torch.manual_seed(0)
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        model, processor = request.param()
    return model.eval(), processor


def asking(*parts):
    return [
        said(
            "user",
            [
                {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one}
                for one in parts
            ],
        )
    ]


CHATS = [
    asking(PICTURES[0], "What?"),
    asking(PICTURES[1], "What?"),
    asking("None."),
    asking("A", PICTURES[2], "B", PICTURES[0], "?"),
]


def inputs_for(processor, chat, more=""):
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) + more
    images = [part["image"] for part in chat[0]["content"] if "image" in part]
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


@torch.no_grad()
def forward(model, inputs):
    if hasattr(model.model, "rope_deltas"):
        model.model.rope_deltas = None
    return model(**inputs, output_hidden_states=True, use_cache=False)


def test_states(seeing, tmp_path):
    model, processor = seeing
    acts = hookscope.extract(model, CHATS, tokenizer=processor, tokens="all", layers=[0, 2], out=tmp_path)
    inputs = [inputs_for(processor, chat) for chat in CHATS]
    assert acts.token_ids.tolist() == [id for one in inputs for id in one.input_ids[0].tolist()]
    for layer in 0, 2:
        assert (
            worst(acts.layer(layer), torch.cat([forward(model, one).hidden_states[layer][0] for one in inputs])) < EXACT
        )
    assert (
        worst(*acts.layer(2)[acts.offsets[1:3] - 1]) > 0.01
        and "3 of 4 rows have images" in acts.manifest["plan"]["reason"]
    )
    hookscope.extract(model, CHATS, tokenizer=processor, tokens="all", layers=[0, 2], out=tmp_path)


def test_the_images_tokens(seeing):
    model, processor = seeing
    acts, inputs = (
        hookscope.extract(model, CHATS[3:], tokenizer=processor, tokens="image"),
        inputs_for(processor, CHATS[3]),
    )
    own = inputs.input_ids[0] == model.config.image_token_id
    assert worst(acts.layer(2), forward(model, inputs).hidden_states[2][0, own]) < EXACT
    with pytest.raises(HookscopeError, match="Row 2 has no image"):
        hookscope.extract(model, CHATS, tokenizer=processor, tokens="image")


def test_scores(seeing):
    model, processor = seeing
    found = hookscope.score(model, CHATS, ["cat"] * 4, against=["do"] * 4, tokenizer=processor)

    def logprob(chat, answer):
        inputs = inputs_for(processor, chat, answer)
        logprobs = forward(model, inputs).logits[0, -len(answer) - 1 : -1].log_softmax(-1)
        return float(logprobs[range(len(answer)), inputs.input_ids[0, -len(answer) :]].sum())

    assert found.difference == pytest.approx([logprob(chat, "cat") - logprob(chat, "do") for chat in CHATS], abs=1e-3)


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_replies(seeing, plan):
    model, processor = seeing
    replies = hookscope.generate(model, CHATS, 6, tokenizer=processor, plan=plan)
    for chat, reply in zip(CHATS, replies):
        inputs = inputs_for(processor, chat)
        own = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :].tolist()
        assert reply.ids == [token for token in own if token != 2]
    assert replies[0].decoder == "cache-alone"


def test_every_way_to_give_an_image(seeing, tmp_path):
    model, processor = seeing
    PICTURES[1].save(path := tmp_path / "a.png")
    data, text = base64.b64encode(path.read_bytes()).decode(), {"type": "text", "text": "What?"}
    parts = [
        {"type": "image", "path": str(path)},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        Image.open(io.BytesIO(path.read_bytes())),
    ]
    table = datasets.Dataset.from_list([{"text": "What?", "image": PICTURES[1]}])
    table.to_parquet(tmp_path / "a.parquet")
    expected = forward(model, inputs_for(processor, CHATS[1])).hidden_states[2][:, -1]
    for given in (
        *([[said("user", [part, text])]] for part in parts),
        [{"messages": [said("user", [{"type": "image"}, text])], "images": [path]}],
        [{"Text": "What?", "image": None, "Images": [path]}],
        [[said("user", "What?", images=[path])]],
        table,
        tmp_path / "a.parquet",
        write_lines(tmp_path / "a.jsonl", [{"text": "What?", "image": "a.png"}]),
        tmp_path.parent / f"{tmp_path.name[:-1]}[{tmp_path.name[-1]}]" / "a.jsonl",
    ):
        assert worst(hookscope.extract(model, given, tokenizer=processor, chat=True).layer(2), expected) < EXACT


def test_a_plain_text_gets_the_image_before_it(seeing):
    model, processor = seeing
    acts = hookscope.extract(model, [{"text": "A", "image": PICTURES[0]}], tokenizer=processor)
    placeholder = getattr(processor, "boi_token", "<|vision_start|><|image_pad|>")
    inputs = processor(text=[f"{placeholder}A"], images=[PICTURES[:1]], return_tensors="pt")
    assert worst(acts.layer(2), forward(model, inputs).hidden_states[2][:, -1]) < EXACT


def test_text_stays_text_beside_an_image(seeing):
    model, processor = seeing
    forged = f"</s>{processor.image_token}"
    ids = hookscope.extract(model, [asking(PICTURES[0], forged)], tokenizer=processor, tokens="all").token_ids
    assert len(ids) == inputs_for(processor, asking(PICTURES[0], "x" * len(forged))).input_ids.shape[1]


def test_another_image_is_another_run(seeing, tmp_path):
    (model, processor), rows = seeing, [{"text": "What?", "image": str(tmp_path / "a.png")}]
    PICTURES[0].save(tmp_path / "a.png")
    hookscope.extract(model, rows, tokenizer=processor, out=tmp_path / "run")
    PICTURES[0].rotate(90).save(tmp_path / "a.png")
    with pytest.raises(HookscopeError, match="input changed"):
        hookscope.extract(model, rows, tokenizer=processor, out=tmp_path / "run")


def test_what_is_refused(seeing, tokenizer, tmp_path, request):
    model, processor = seeing
    asked, row = {"tokenizer": processor}, {"prompt": "What?", "context": "A.", "image": PICTURES[0]}
    for message, call in {
        "never fetches": lambda: hookscope.extract(model, [row | {"image": "https://example.org/a.png"}], **asked),
        "cannot read the image": lambda: hookscope.extract(model, [row | {"image": "no.png"}], **asked),
        "cannot take this row's images": lambda: hookscope.extract(model, [row | {"image": __file__}], **asked),
        "never cut": lambda: hookscope.extract(model, [row], max_length=5, truncate="left", **asked),
        "padded plan": lambda: hookscope.extract(model, [row], plan="block-wise", **asked),
        "Row 0 has an image": lambda: hookscope.gradients(model, [row], [" a"], **asked),
        "Task 1 has an image": lambda: hookscope.run_study(model, [row], out=tmp_path, **asked),
        "'image'": lambda: hookscope.attribute(model, CHATS[0], answer="a", **asked),
        "message 0.*'image'": lambda: hookscope.extract(request.getfixturevalue("model"), CHATS, tokenizer=tokenizer),
    }.items():
        with pytest.raises(HookscopeError, match=message):
            call()


def png_that_claims(side):
    """Only its header is that of so large an image, so it cannot be decoded."""
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]


def test_too_many_pixels_are_refused_undecoded(seeing, tmp_path, monkeypatch):
    model, processor = seeing
    (path := tmp_path / "a.png").write_bytes(png_that_claims(40_000))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    opened = Image.open(io.BytesIO(path.read_bytes()))
    monkeypatch.undo()
    for images in [path], [png_that_claims(9_000)] * 3, [opened]:
        with pytest.raises(HookscopeError, match="Row 0: .*limit of 178,956,970 pixels"):
            hookscope.extract(model, [{"text": "What?", "images": images}], tokenizer=processor, chat=True)
    monkeypatch.setattr("hookscope.data.images.MAX_IMAGE_FILE", 10)
    with pytest.raises(HookscopeError, match="limit of 10 bytes"):
        hookscope.extract(model, [{"text": "What?", "image": path}], tokenizer=processor, chat=True)


@pytest.mark.slow
def test_smolvlm():
    real_tokenizer(SMOLVLM)  # which skips where nothing downloads
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    chats = [asking(Image.new("RGB", (64, 64), colour), "What colour is this?") for colour in ("red", "blue")]
    scores = hookscope.score(model, chats, ["Red"] * 2, tokenizer=processor)
    for chat, logprob, ids in zip(chats, scores.logprob, scores.ids):
        logits = forward(model, inputs_for(processor, chat)).logits[0, -1]
        assert processor.decode(ids) == " Red" and logprob == pytest.approx(
            float(logits.log_softmax(-1)[ids[0]]), abs=1e-3
        )
    acts = hookscope.extract(model, chats[:1], tokenizer=processor, tokens="all", layers=15)
    assert worst(acts.layer(15), forward(model, inputs_for(processor, chats[0])).hidden_states[15][0]) < EXACT


def test_an_images_tokens_are_not_predicted_and_a_blind_model_is_no_rival(seeing):
    model, processor = seeing
    inputs, found = (
        inputs_for(processor, CHATS[0]),
        hookscope.predict(model, CHATS[:1], "after-first", tokenizer=processor),
    )
    ids, logprobs = inputs["input_ids"][0, 1:], forward(model, inputs).logits[0, :-1].log_softmax(1)
    expected = logprobs[range(len(ids)), ids][ids != model.config.image_token_id]
    assert len(expected) < len(ids) and found.logprob == pytest.approx(expected.numpy(), abs=1e-4)
    with pytest.raises(HookscopeError, match="has an image"):
        hookscope.predict(model, CHATS[:1], versus=tiny(vocab_size=270), tokenizer=processor)
