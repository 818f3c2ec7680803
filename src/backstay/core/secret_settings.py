"""Finding literal values under names that say they are secrets, in the usual forms of settings.

The search starts from the name and never from the start of a line, so a line may have any prefix.
Each name costs bounded work, apart from a long value, which is then passed over.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from backstay.core.credentials import Found, looks_random
from backstay.core.secret_names import STEMS, Needs, is_secret, needs, reads_as_words, words_in

HINT = f"(?i:{STEMS})"

_NEAR = 200  # characters of context
_MOST_ITEMS = 100
_STEM = re.compile(rf"(?:{STEMS})[\w.-]{{0,80}}+".encode())
_NAME_PART = re.compile(r"[\w.-]*", re.ASCII)
_ESCAPE_END = re.compile(r"(?<=\\)[nrt]|(?<=\x1b\[)\d*m")

# What stands between a name and its value.
_LINK = re.compile(
    r"""
      (?P<default> ["'],[^()]{0,200}?\bdefault[ ]?=[ ]?(?=["']) )
    | (?P<pair>  # name: X / value: …, as in Kubernetes, plists and .NET
        (?:\\?["'])?(?:</\w+>)?[ \t,{]{0,8}+(?:(?:\r?\n|\\n)[^\n]{0,200}?)??
        (?: (?:\\?["'])?(?<![\w-])(?:(?:Parameter)?[vV]alue|default)
            (?:\\?["'])?[ \t]{0,40}[:=][ \t]{0,8}
          | <(?:value|string)> ) )
    | (?P<after> ["'](?=\s?/>) )  # <add value="…" key="X"/>
    | (?P<element> (?:["']|[ ][^<>\n]{1,100}+)?>\s{0,80}+(?:<!\[CDATA\[)?(?=[^<]{1,2000}+</) )
    | (?P<typed>  # a declaration in Python, TypeScript, Rust, Go, C or R
        (?: :[ ]&?[A-Za-z][\w\[\]|?' ]{1,40}[ ]=[ ] | [ ]{1,40}(?:string|\[\]byte)[ ]=[ ]
          | \[\w{0,40}\][ ]?(?:PROGMEM[ ])?=[ ]? | [ ]{0,40}<<?-[ ]? )
        (?=["']|[\w.:\[\] ]{1,40}\() )
    | (?P<setter> \([ ]?(?=["'][^\n]{1,500}?["'][ ]?\)) )
    | (?P<cell> [`*]{0,2}[ ]{1,60}+\|[ ]{1,60}+`?(?=[^\s|]{1,200}+[ ]{1,60}\|) )
    | (?P<fallback> :[-=](?=[^\s}]{1,200}+\}) )  # ${X:-…}
    | (?P<assigned> (?:\\{0,3}["']|\*\*|`)?\]?[ \t]{0,60}+
        (?: =>|[:?]=|=(?!=) | :\*\*(?=[ ]) | (?<![ ]):(?!:) | :(?![\w:])
        | (?<=[A-Z])=(?==\S{12}))[ \t]{0,60}(?:(?<=:[ ])(?:!!|&)\w{1,40}[ ](?=\S))? )
    | (?P<argument> (?:["']?,\s{0,60}+|["']\)?[ ](?:\|\||\?\?|or)[ ])(?=["'])
        | [ ](?:\|\||\?\?)[ ](?=["']) | "?\r?\n[^\n]{0,200}?-[ ](?![ ]) )
    | (?P<spaced> [ \t]{1,60} )
    """,
    re.VERBOSE,
)
_QUOTED = re.compile(
    r'''[bru]?(?:"""\s*+(?P<a>[^" ]{1,4000}?)\s*+"""|\'\'\'\s*+(?P<b>[^' ]{1,4000}?)\s*+\'\'\''''
    r"""|"(?P<c>(?:[^"\\\n]|\\.)*+)"|'(?P<d>(?:[^'\n]|'')*+)'"""
    r"""|(?P<escaped>\\{1,3}["'])(?P<e>[^"'\n]*?)(?P=escaped))"""
)
# A call that stands for the literal in it. In most calls, a literal is the name of the value.
_WRAPPERS = re.compile(
    r"""(?: (?:new[ ]|\w{1,40}\.)?
            (?:Secret(?:Str|Bytes|String)|Field|Some|String|(?:String|Secret)::\w{3,4}|\[\]byte)
            \(\s{0,60}+
          | [\w.]{1,40}\([^()]{0,200}?\bdefault[ ]?=[ ]?
          | ConvertTo-SecureString[ ](?:-String[ ])?
        ){1,3}(?=b?["'])""",
    re.VERBOSE,
)
_BARE = re.compile(r"""(?:[^\s"'`\\<\0\x1b]|\\(?![nr"'\s])|<(?!/)|["'`](?=[^\s"'`,;)\]}\\]))++""")
_LINE_END = re.compile(r"""["'`]?(?:[ \t]*(?:[\r\n\0\x1b]|\\[nr]|\Z)|[ \t]+(?:\#|\\|; ))""")
_MORE_WORDS = re.compile(r"(?: [^\W_]{1,20}[!?]?){2,23}")
_DELIMITER = re.compile(r"->|[,;(){}\[\]<>]|&\w+=")
_NEXT_IN_LIST = re.compile(r";|&(?:amp;)?[\w.-]+=|,\w+=|\)\]|[,)\]}]*$")
_SCHEME = re.compile(r"(?:(?:Bearer|Basic|[Tt]oken|ApiKey|Bot) (?=\S))?")
_BLOCK = re.compile(r"[|>][+-]?[ \t]*\r?\n")
_BELOW = re.compile(r"[\[{]?[ \t]*\r?\n")
_ITEM = re.compile(r"""(?:- |"?(?P<key>[\w.-]+)"?: )?["']?(?P<value>[\w+/=.-]+)["']?,?""")
_INLINE_ITEM = re.compile(r"""[\[,] ?["'](?P<value>[\w+/=.-]+)["']""")
_VALUE_BEFORE = re.compile(r"""value=["']([^"']*)["'] (?:key|name)=["'][\w:/]*\Z""")

_IDENTIFIER = re.compile(r"[-&*$@!:]{0,2}[A-Za-z_]\w*(?:(?:\??\.|->|::)[A-Za-z_]\w*)*[!?]?")
_EXPRESSION = re.compile(
    rf"""[(\[]*{_IDENTIFIER.pattern}
    (?: [)\]}}]*[,;:]?
      | [(\[<{{](?:["'].*|[\w.,=*+:&$/(\[<>\])-]*(?:["'].*|[(\[)\]>}},;:?]|[)\]]\.\w+))? )""",
    re.VERBOSE,
)
_CODE_WORD = re.compile(
    "value|data|name|text|args|kwargs|result|response|config|settings|options|input|self|this"
    "|bytes|bool|boolean|number|int|object|dict|list|any|callable|str|string|type|lambda"
)
_DECLARES = re.compile(
    r"\b(?:ENV|ARG|define|(?i:setenv)|setx|\w+gi_param|configure set|set -\w+)[ \t]+\Z"
)
_NETRC = re.compile(r"\b(?:machine|login)[ \t]+\S+(?:[ \t]+|\r?\n[^\n]*)\Z")
_CALLED = re.compile(
    r"""(?:(?:define|[eE]nv|ENV|environ\.\w+|[Pp]roperty|[oO]ption|[cC]onfig"""
    r"""|\.(?:put|set|get|fetch)(?:String|default)?)\(\s?["']|\benv\.)\Z"""
)
_SETTER = re.compile(
    r"(?:^|\.)(?:[sS]et|[wW]ith)[A-Z_]\w*$|\.(?i:password|(?:api|secret)_?key|client_?secret)$"
)
_KEY_IN_PROSE = re.compile(r"(?i:\b(?:api|secret|access|private) key)\Z")
_CALL_ENDS = re.compile(r"\r?\n[\d\s+-]{0,80}+\)")
_LABELLED = re.compile(r"""(?:(?:[Nn]ame|[Kk]ey)\\?["']?\s?[:=>]\s?|variable )\\?["']?[\w:/]*\Z""")

_KUBERNETES = re.compile(r"""kind"?: "?Secret\b""")
_DOCUMENT_END = re.compile(r"(?<!-)---[ \t]*\r?\n|apiVersion\b|\Z")
_DATA = re.compile(r""""?\b(?:stringData|data)"?:(?: \{)?[ \t]*\r?\n""")
_ENTRY = re.compile(r""""?[\w.-]+"?:[ \t]+["']?(?![|>])(.*[^\s"',])""")


class _Value(NamedTuple):
    start: int
    end: int
    is_bare: bool = False
    """Whether it has no quotes, and so may be code."""


def find_settings(text: str) -> Iterator[Found]:
    done = 0
    for stem in _STEM.finditer(text.encode("ascii", "replace").lower()):
        if stem.start() < done:
            continue
        start = _start_of_name(text, stem.start())
        name = text[start : stem.end()]
        needed = needs(name)
        if len(name) == len("key") and _KEY_IN_PROSE.search(text, max(0, start - 8), stem.end()):
            needed = Needs.RANDOM
        if needed and (link := _LINK.match(text, stem.end())):
            setting = _Setting(text, start, name, link)
            needed = setting.needs(needed)
            if needed and (value := setting.secret(needed)):
                yield Found(value.start, value.end, "secret")
                done = value.end
            elif needed and link.lastgroup == "assigned":
                yield from setting.items()
            done = max(done, setting.read_to - _NEAR)
    if _KUBERNETES.search(text):
        yield from _kubernetes_secrets(text)


def _start_of_name(text: str, stem: int) -> int:
    before = _NAME_PART.match(text[max(0, stem - 80) : stem][::-1])
    start = stem - (before.end() if before else 0)
    return escape.end() if (escape := _ESCAPE_END.match(text, start)) else start


class _Setting:
    """A name that says it is a secret, and the text around it."""

    def __init__(self, text: str, start: int, name: str, link: re.Match[str]) -> None:
        self.text, self.name, self.link, self.form = text, name, link, link.lastgroup
        self.context = text[max(0, start - _NEAR) : start]
        self.before = before = self.context.rpartition("\n")[2]
        self.start, self.read_to = start, 0
        self.is_flag = name.startswith("--") or (name[0] == "-" and before.endswith((" ", '"')))
        self.is_variable = link[0] == "=" and name.rpartition("-")[2].isupper()
        """Whether it is written as in `.env` or a shell, where a variable would have a `$`."""
        self.is_listed = link[0] == "=" and before.rstrip(" ").endswith((";", "&", "?"))
        """Whether it is part of a connection string or a query."""
        self.is_enclosed = before.count("(") > before.count(")") or before.endswith((",", "{"))

    def needs(self, needed: Needs) -> Needs | None:
        """What a value must be here. None if this is no setting."""
        name, before = self.name, self.before
        match self.form:
            case "pair":
                return needed if _LABELLED.search(before) else None
            case "element":
                return needed if before.endswith(("<", '"', ":")) else None
            case "setter":
                return needed if _SETTER.search(name) else None
            case "cell":
                is_cell = before.rstrip(" `*").endswith("|")
                return max(needed, Needs.UNUSUAL) if is_cell else None
            case "argument":
                if self.is_flag or _CALLED.search(before):
                    return needed
                return Needs.RANDOM if before.endswith(('("', "('", "{")) else None
            case "spaced":
                is_netrc = name == "password" and _NETRC.search(self.context)
                is_quoted = self.text.startswith(("'", '"'), self.link.end())
                is_given = is_quoted and name.lower().endswith("password")  # as in SQL and Gradle
                if self.is_flag or is_netrc or is_given or _DECLARES.search(before):
                    return needed
                if needed is not Needs.LITERAL and not name.isupper():
                    return None
                return Needs.RANDOM if before[-2:-1].isalpha() else max(needed, Needs.UNUSUAL)
        if name == "PASS" and not self.is_variable:  # a test's result
            return None
        if name in ("PWD", "OLDPWD") and self.text.startswith("/", self.link.end()):
            return None
        is_certain = (self.is_variable and name.endswith("_TOKEN")) or (
            self.is_listed and name.lower() == "pwd"
        )
        if is_certain and needed is Needs.UNUSUAL:
            return Needs.LITERAL
        return max(needed, Needs.UNUSUAL) if self.link[0] == ":" else needed

    def secret(self, needed: Needs) -> _Value | None:
        if not (value := self._value()):
            return None
        found = self.text[value.start : value.end]
        is_code = value.is_bare and self._is_code(found, value.end)
        in_env = self.is_variable and not self.text.startswith((",", ")"), value.end)
        return value if not is_code and is_secret(self.name, found, needed, in_env=in_env) else None

    def items(self) -> Iterator[Found]:
        """The random values in a list, or on the lines below. Most of what is there is code."""
        text, at, found = self.text, self.link.end(), []
        if below := _BELOW.match(text, at):
            lines = _indented(text, below.end(), len(self.before.rstrip("\"'")))
            found = [_ITEM.fullmatch(text, *line) for line in islice(lines, _MOST_ITEMS)]
        while item := _INLINE_ITEM.match(text, at):
            found.append(item)
            at = item.end()
        for item in filter(None, found):
            key = item.groupdict().get("key")
            is_member = not key or (self.name.lower().endswith("s") and needs(f"secret_{key}"))
            if is_member and is_secret(self.name, item["value"], Needs.RANDOM):
                yield Found(*item.span("value"), "secret")

    def _value(self) -> _Value | None:
        text, at = self.text, self.link.end()
        if self.form == "element":
            content = text[at : text.index("<", at)].rstrip().removesuffix("]]>")
            return _Value(at, at + len(content))
        if self.form == "after":
            offset, value = self.start - len(self.before), _VALUE_BEFORE.search(self.before)
            return value and _Value(offset + value.start(1), offset + value.end(1))
        if self.form == "fallback":
            return _Value(at, text.index("}", at))
        if self.link[0].rstrip().endswith(":") and (block := _BLOCK.match(text, at)):
            return self._block(block)
        if self.form in ("assigned", "typed") and (wrappers := _WRAPPERS.match(text, at)):
            at = wrappers.end()
        if quoted := _QUOTED.match(text, at):
            start, end = quoted.span(quoted.lastgroup or 0)
            is_closing = (self.before + self.link[0]).count(text[start - 1]) % 2
            if is_closing and not text[start].isalnum():  # as in `"password: " + name`
                return None
            return _Value(_after_scheme(text, start), end)
        if self.form == "typed":
            return None
        if self.is_listed and text.startswith("{", at):  # ODBC
            end = text.find("}", at, at + _NEAR)
            return _Value(at + 1, end) if end > 0 else None
        at += "**" in self.link[0] and text.startswith("`", at)  # Markdown
        at += text.startswith(("'", '"'), at)  # the line is cut off, or the value goes on below
        return self._bare(_after_scheme(text, at))

    def _bare(self, start: int) -> _Value | None:
        text = self.text
        if not (bare := _BARE.match(text, start)) or text.startswith("\0" * 20, bare.end()):
            return None
        self.read_to = end = bare.end()
        word, ends_line = bare[0], _LINE_END.match(text, end)
        is_first_in_list = self.link[0] == "=" and re.search(r";[A-Z][A-Za-z]+(?:=|$)", word)
        if self.is_listed or is_first_in_list:
            cut = _NEXT_IN_LIST.search(word[: 20 * _NEAR])
            return _Value(start, start + cut.start() if cut else end, is_bare=True)
        stands_alone = (ends_line or self.is_variable or self.is_flag) and not self.is_enclosed
        if stands_alone and not _is_expression(word):
            return _Value(start, start + len(word.rstrip(";,")), is_bare=True)
        if delimiter := _DELIMITER.search(word):
            is_call = delimiter[0] in ("(", "[", "{", "<", "->")
            return None if is_call else _Value(start, start + delimiter.start(), is_bare=True)
        if word.isalpha() and self.form != "spaced" and (more := _MORE_WORDS.match(text, end)):
            end = more.end() if _LINE_END.match(text, more.end()) else end  # a passphrase
        return _Value(start, end, is_bare=True)

    def _block(self, block: re.Match[str]) -> _Value | None:
        """A YAML scalar on the lines below."""
        lines = _indented(self.text, block.end(), len(self.before))
        if not (first := next(lines, None)):
            return None
        self.read_to = max(end for _, end in (first, *lines))
        return _Value(first[0], self.read_to)

    def _is_code(self, found: str, end: int) -> bool:
        """Whether text without quotes is a variable, a type or a description."""
        words, after = words_in(found[:_NEAR]), self.text[end : end + 1]
        if " " in found:
            return not found.islower() or any(map(_is_secret_word, words))
        if self.form == "spaced" and found.startswith("-"):
            return True
        if not _IDENTIFIER.fullmatch(found):
            return found.startswith(('f"', "f'"))
        if len(found) >= 32 and looks_random(found) and "." not in found:
            return False
        if self.link[0] in ('": ', "': ") and after == ",":  # a mapping in code
            return True
        has_digit = any(map(str.isdigit, found))
        names_secret = bool(words) and _is_secret_word(words[-1]) and not found[-2:].isdigit()
        in_code = after in (",", ";", ")", "]", "}") or self.name.startswith(("self.", "this."))
        if self.is_listed or self.form in ("spaced", "pair", "argument", "cell"):
            return self.is_flag and found.isupper() and not has_digit  # as in a command's help
        if (self.is_variable or self.is_flag or after == ";") and self.link[0] == "=":
            return self.is_enclosed and (names_secret or not has_digit)
        is_spaced = "= " in self.link[0]
        in_code |= is_spaced and self.before.endswith(("  ", "let ", "var ", "const "))
        in_code |= self.link[0] == "=" and bool(_CALL_ENDS.match(self.text, end))
        goes_on = self.link[0] != "=" and not _LINE_END.match(self.text, end)
        is_type = found[0].isupper() and "key" in self.name.lower()
        is_compound = "." in found or (is_spaced and len(words) > 1)
        if names_secret and (in_code or goes_on or is_type or is_compound or len(words) <= 2):
            return True
        may_be_code = in_code or goes_on or (self.link[0] == "=" and self.before.endswith(", "))
        if may_be_code and any(map(_is_secret_word, words)) and not found[-1].isdigit():
            return True
        if _is_noise(found) or (looks_random(found) and "." not in found):
            return False
        if has_digit:
            return ("." in found and (in_code or is_spaced)) or (goes_on and len(found) < 8)
        return (
            in_code
            or goes_on
            or is_type
            or is_compound
            or any(map(_CODE_WORD.fullmatch, words[-1:]))
        )


def _after_scheme(text: str, at: int) -> int:
    scheme = _SCHEME.match(text, at)
    return scheme.end() if scheme else at


def _is_expression(word: str) -> bool:
    word = word[:_NEAR]
    is_call = word.rstrip(",;:").endswith((")", "]", "(", "({"))
    return bool(_EXPRESSION.fullmatch(word)) and (is_call or not _is_noise(word))


def _is_noise(word: str) -> bool:
    """Whether a word that could be code begins with random letters."""
    head = re.split(r"[._(\[]", word.lstrip("(["))[0]
    return looks_random(head) or not reads_as_words(head)


def _is_secret_word(word: str) -> bool:
    return len(word) > 2 and needs(f"a_{word}") is not None


def _indented(text: str, at: int, column: int) -> Iterator[tuple[int, int]]:
    """The content of each line from `at` on, while that starts to the right of `column`."""
    while at < len(text):
        end = text.find("\n", at) % (len(text) + 1)
        # One character more, since a line's number may be a digit longer.
        line = text[at + column + 1 : end].rstrip()
        if not (line[:1].isspace() and line.strip()):
            return
        yield at + column + 1 + len(line) - len(line.lstrip()), at + column + 1 + len(line)
        at = end + 1


def _kubernetes_secrets(text: str) -> Iterator[Found]:
    """Find the values in a Kubernetes `Secret`, which are secrets under any name."""
    start = 0
    for border in _DOCUMENT_END.finditer(text):
        document, offset, start = text[start : border.end()], start, border.end()
        done = 0
        for data in _DATA.finditer(document) if _KUBERNETES.search(document) else ():
            if data.start() < done:
                continue
            column = data.start() - document.rfind("\n", 0, data.start()) - 1
            for begin, done in _indented(document, data.end(), column):
                entry = _ENTRY.match(document, begin, done)
                if entry and is_secret("secret", entry[1], Needs.LITERAL):
                    yield Found(offset + entry.start(1), offset + entry.end(1), "secret")
