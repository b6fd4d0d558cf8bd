"""Tiny models that listen or look, and the files that they are given."""

import json
import wave

import numpy as np

import tiny

RATE, POSITIONS = 16000, 24
_CONTROLS = "endoftext startoftranscript en fr translate transcribe nospeech notimestamps"


def _randomized(model):
    import torch

    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name and name.endswith("weight"):
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(0, parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1)
    return model.eval()


def _add_tokens(folder, tokens, **config):
    """Gives their ids."""
    from tokenizers import Tokenizer

    tiny.save_tokenizer(folder, tiny.VOCAB - len(tokens))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return [*map(tokenizer.token_to_id, tokens)]


def save_whisper(folder, seconds=1):
    """Its window has so many seconds. Gives transformers' model and feature extractor."""
    import torch
    import transformers

    names = [f"<|{name}|>" for name in _CONTROLS.split()]
    end, start, en, fr, translate, transcribe, silence, plain = _add_tokens(
        folder, names, eos_token=names[0]
    )
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    ids["decoder_start_token_id"] = start
    config = transformers.WhisperConfig(
        **{"d_model": 64, "vocab_size": plain + 1, "num_mel_bins": 20, **ids},
        **{"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 96},
        **{"decoder_layers": 3, "decoder_attention_heads": 2, "decoder_ffn_dim": 128},
        **{"max_source_positions": 50 * seconds, "max_target_positions": POSITIONS},
        begin_suppress_tokens=None,
    )
    torch.manual_seed(0)
    model = _randomized(transformers.WhisperForConditionalGeneration(config))
    model.generation_config = transformers.GenerationConfig(
        **ids,
        max_length=POSITIONS,
        is_multilingual=True,
        forced_decoder_ids=[[1, None], [2, transcribe]],
        lang_to_id={"<|en|>": en, "<|fr|>": fr},
        task_to_id={"transcribe": transcribe, "translate": translate},
        no_timestamps_token_id=plain,
        suppress_tokens=[*range(0, 280, 2), start, en, fr, translate, transcribe, silence, plain],
        begin_suppress_tokens=[*range(1, 360, 2), end],
    )
    model.save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=seconds)
    extractor.save_pretrained(folder)
    return model, extractor


def tones(seconds, seed=0, rate=RATE):
    """A chord whose notes swell and fade, the same at any rate."""
    random, time = np.random.default_rng(seed), np.arange(int(seconds * rate)) / rate
    pitches, beats = random.uniform(100, 3000, (12, 1)), random.uniform(1, 9, (12, 1))
    return (np.sin(2 * np.pi * pitches * time) * np.sin(beats * time) ** 2).mean(0)


def write_wav(path, samples, rate=RATE):
    """`samples` has a column a channel, if there are several. Gives them as they were stored."""
    stored = np.round(samples * 32767).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((stored[:1].size or 1, 2, rate, 0, "NONE", ""))
        file.writeframes(stored.tobytes())
    return stored.astype(np.float32) / 32768


def write_clips(folder):
    rows = [{"audio": f"{n}.wav", "text": "The quick fox."} for n in range(2)]
    for seed, row in enumerate(rows):
        write_wav(folder / row["audio"], tones(0.8, seed))
    (folder / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "clips.jsonl"


def draw(colour, shape, size=(320, 240), ground="white"):
    from PIL import Image, ImageDraw

    image = Image.new("RGBA", size, ground)
    pen, circle = ImageDraw.Draw(image), (size[0] / 2, size[1] / 2, min(size) / 3)
    if shape == "circle":
        pen.circle(circle[:2], circle[2], colour)
    else:
        pen.regular_polygon(circle, {"triangle": 3, "square": 4}[shape], fill=colour)
    return image


def write_pictures(folder):
    rows = []
    for number, drawn in enumerate([("red", "circle"), ("blue", "square")]):
        draw(*drawn).save(folder / f"{number}.png")
        rows.append({"image": f"{number}.png", "prompt": "What is it?", "completion": drawn[1]})
    (folder / "pictures.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "pictures.jsonl"


_TEMPLATE = (
    "<s>{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else ' ' + part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_smolvlm(folder):
    """A tile has 32 by 32 pixels and four tokens. Gives transformers' model and processor."""
    import torch
    import transformers
    from transformers.models.idefics3 import image_processing_pil_idefics3 as pillow

    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    marks += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    image, *_ = _add_tokens(folder, marks, bos_token="<s>", eos_token="</s>")
    vision = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = transformers.Idefics3Config(
        vision_config=vision,
        text_config={"model_type": "llama", **tiny.LLAMA},
        image_token_id=image,
        scale_factor=2,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = _randomized(transformers.Idefics3ForConditionalGeneration(config))
    model.save_pretrained(folder)
    pictures = pillow.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, image_mean=[0.4, 0.5, 0]
    )
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    processor = transformers.Idefics3Processor(pictures, tokenizer, 4, _TEMPLATE)
    processor.save_pretrained(folder)
    return model, processor
