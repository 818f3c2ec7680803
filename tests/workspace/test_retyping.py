"""Text that comes back from an editor."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backstay import Rejected
from backstay.core.editor_text import editable, retyped
from backstay.core.text import as_text

texts = st.lists(st.sampled_from(["a", "b", "é", "\n", "\n", "\r\n", "\r"])).map("".join)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@given(texts, encodings)
def test_saving_what_was_opened_changes_no_byte(text, encoding):
    data = f"x{text}".encode(encoding)
    assert retyped(data, editable(as_text(data).text)) == data


def test_only_the_changed_lines_get_the_usual_ending():
    assert retyped(b"a\r\nb\nc\r\nd\r\n", "a\nb\nC\nnew\nd\n") == b"a\r\nb\nC\r\nnew\r\nd\r\n"


def test_a_character_that_the_encoding_cannot_hold_is_named():
    with pytest.raises(Rejected, match="cp1252"):
        retyped("café au lait\n".encode("cp1252"), "雪\n")
