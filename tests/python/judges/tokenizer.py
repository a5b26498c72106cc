"""A tiny tokenizer with a chat template, saved by transformers."""

import tokenizers
import transformers

WORDS = ["<unk>", "<s>", "</s>", "user", "hello", "wörld", "first", "second"]
CHAT = [{"role": "user", "content": "hello wörld"}]


def save_tokenizer(folder, greeting="first"):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = greeting + " {% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)


def chat_words(folder):
    """CHAT, after the folder's template and tokenizer."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer.tokenize(tokenizer.apply_chat_template(CHAT, tokenize=False))
