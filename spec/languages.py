"""A modest guess at a text's language: by its script, and within the Latin one by its commonest words."""

import re
import unicodedata
from collections import Counter

UNKNOWN = "und"
_READ_CHARACTERS = 500
# By the first word of a letter's Unicode name. A script counts as its most written language.
_SCRIPTS = {
    "CJK": "zh",
    "HIRAGANA": "ja",
    "KATAKANA": "ja",
    "HANGUL": "ko",
    "CYRILLIC": "ru",
    "ARABIC": "ar",
    "HEBREW": "he",
    "GREEK": "el",
    "DEVANAGARI": "hi",
    "THAI": "th",
}
_DENSE = ("zh", "ja", "ko")  # one of their characters says as much as about three letters
_COMMON_WORDS = {
    "en": "the of and to in is that it for you what how with are this on a an my i do does can why me please",
    "de": "der die das und ist nicht ein eine einen ich du sie mit zu von wie was für auf den bitte mir in",
    "fr": "le la les de des du et est un une que qui pour dans pas je vous ce en quel quelle comment sur moi",
    "es": "el la los las de del y es un una que qué por para en con cómo cuál se no mi su sobre al me",
    "it": "il lo la gli le di del della e è un una che per con non come qual sono mi cosa in su perché",
    "pt": "o a os as de do da e é um uma que para com não como qual em no na você por meu sobre",
    "nl": "de het een en is van niet ik je dat wat hoe met voor op zijn te mijn kun over in waarom",
}
LANGUAGES = (*_COMMON_WORDS, *dict.fromkeys(_SCRIPTS.values()), UNKNOWN)


def guess_language(text: str) -> str:
    text = text[:_READ_CHARACTERS].lower()
    letters = Counter(
        _SCRIPTS.get(unicodedata.name(each, "").partition(" ")[0], "") for each in text if each.isalpha()
    )
    if letters["ja"]:  # Japanese is written with Chinese characters too
        letters["ja"] += letters.pop("zh", 0)
    if script := max(letters, key=lambda each: letters[each] * (3 if each in _DENSE else 1), default=""):
        return script
    words = Counter(re.findall(r"[^\W\d_]+", text))
    votes = Counter({code: sum(words[w] for w in common.split()) for code, common in _COMMON_WORDS.items()})
    (best, most), (_, second) = votes.most_common(2)
    return best if most > second else UNKNOWN
