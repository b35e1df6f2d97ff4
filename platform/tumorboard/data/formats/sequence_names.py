"""Recognizes an MRI sequence from a series description, a file name or a column header."""

import re
import unicodedata

T1, FLAIR, T1_CONTRAST, T2 = KNOWN_SEQUENCES = ("T1", "FLAIR", "T1c", "T2")  # in the order of their channels

_T1 = (
    r"(3d|ax|sag|cor|ce|pre|post)?t1(wi?|n)?(c|ce|gd|gad|pre|post|se|tse|3d)?|[se]t1w"
    r"|mprage|mp rage|(ir|f)?spgr|bravo"
)
_T2 = r"(3d|ax|sag|cor)?t2(wi?|tse|fse)?|[se]t2w"
_FLAIR = r"(3d|ax|sag|cor|t2w?)?flair(3d)?|t2f|dark ?fluid|da fl"
_CONTRAST = r"\w*t1w?(c|ce|gd|gad|post)|(ce|post)t1w?|post(contrast|gd|gad)?|ce|gd|gad(o\w*)?|contrast|km|c"
_NO_CONTRAST = (
    r"t1n|t1w?pre|pret1w?|pre|wo|w o|without|native?"
    r"|(pre|non|no) ?(contrast|gd|gad\w*|ce|km|c)"
)
# These are other sequences, even if their name has the word T1 or T2.
_OTHER = r"t2 ?star\w*|swi|swan|hemo|tof|mra|mrv|stir|ciss|fiesta|sub$|subtraction|pdw?|adc|dwi"
# These words neither name a sequence nor distinguish two studies.
_DESCRIPTORS = (
    r"ax(ial)?|tra|sag(ittal)?|cor(onal)?|[23]d|[tf]?se|fs|bias|n4|reg(istered)?|norm(alized)?|ss|stripped"
    r"|with|non|no|without"
)
_IRRELEVANT_PATTERN = re.compile(
    r"\b((pre|post) (op|operative|scan|surgery|treatment|rt)|(to|in|space) t[12]\w*)\b"
)
_NAME_WORD_PATTERN = re.compile(
    rf"\b({_T1}|{_FLAIR}|{_T2}|(?!c\b)({_CONTRAST})|pre(contrast|gd|gad)?|{_OTHER}|{_DESCRIPTORS})( c)?\b"
)
_BIDS_NAME_PATTERN = re.compile(r"sub-[^\W_]+(_[a-z]+-[^\W_]+)*_(?P<suffix>[^\W_]+)")


def identify_sequence(name: str) -> str:
    """Return the one of `KNOWN_SEQUENCES` that `name` states, or "". `name` has no file suffix."""
    if match := _BIDS_NAME_PATTERN.fullmatch(name):
        sequence = identify_sequence(match["suffix"])
        agent = re.search(r"_ce-(?!no|pre|false)|_acq-[^\W_]*(gad|gd|post)", name, re.IGNORECASE)
        return T1_CONTRAST if sequence == T1 and agent else sequence
    words = _to_relevant_words(name)
    has_t1, has_t2, has_flair = (_has_word(pattern, words) for pattern in (_T1, _T2, _FLAIR))
    if (has_t1 and has_t2) or (_has_word(_OTHER, words) and not (has_t2 and _has_word("pdw?", words))):
        return ""
    if has_t1:  # "T1 FLAIR" is T1-weighted
        return T1_CONTRAST if find_contrast_statement(name) else T1
    if has_flair:
        return FLAIR
    return T2 if has_t2 and not _has_word(r"gre|ffe|fl2d|f?gr", words) else ""


def find_contrast_statement(name: str) -> bool | None:
    """Return whether `name` says that a contrast agent was given, or None if it says nothing about one."""
    words = _to_relevant_words(name)
    if _has_word(_NO_CONTRAST, words) or re.search(r"(^|[ _])-c\b", name, re.IGNORECASE):
        return False
    # A single C before the sequence may be part of an ID.
    words = re.sub(r"^(.*?)\bc\b(?=.*t1)", r"\1", words) if "+" not in name else words
    return True if _has_word(_CONTRAST, words) else None


def names_other_sequence(name: str) -> bool:
    """Return whether `name` states a sequence such as SWI, which is not one of `KNOWN_SEQUENCES`."""
    return _has_word(_OTHER, _to_relevant_words(name))


def normalize_sequence_name(name: str) -> str:
    """Return the standard spelling of a known sequence, such as `T1c` for `t1ce`, or else `name`."""
    return identify_sequence(name) or unicodedata.normalize("NFKC", name)


def remove_sequence_words(name: str) -> str:
    """Return the words of `name` that may identify its study: `p1` for both `p1_t1ce` and `P1 Ax FLAIR`."""
    if _BIDS_NAME_PATTERN.fullmatch(name):
        return " ".join(re.findall(r"(?:^sub|_ses)-[^\W_]+", name))
    words = to_words(name)
    # `pre op` and `post op` are two studies.
    words = re.sub(r"\b(pre|post) (?=op|scan|surgery|treatment|rt)", r"\1", words)
    return " ".join(_NAME_WORD_PATTERN.sub("", words).split())


def find_name_prefix(name: str) -> str:
    """Return the words of `name` before its sequence, without a series number: `p1` for `5_p1_t1_mpr`."""
    if _BIDS_NAME_PATTERN.fullmatch(name):
        return remove_sequence_words(name)
    words = re.sub(r"^[1-9]\d{0,3} ", "", to_words(name))
    match = _NAME_WORD_PATTERN.search(words)
    return words[: match.start()].strip() if match else words


def to_words(name: str) -> str:
    """Return the letters and digits of `name` in lower case, with one space between words."""
    return " ".join(
        re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold().replace("*", "star"))
    )


def _to_relevant_words(name: str) -> str:
    return _IRRELEVANT_PATTERN.sub(" ", to_words(name))


def _has_word(pattern: str, words: str) -> bool:
    return bool(re.search(rf"\b({pattern})\b", words))
