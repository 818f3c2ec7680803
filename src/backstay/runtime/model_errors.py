"""What an error from a provider means, and how to tell a person about any error."""

import json
import re
from contextlib import suppress

from pydantic import ValidationError
from pydantic_ai import exceptions as ai

from backstay.core import limits
from backstay.core.errors import BackstayError
from backstay.core.text import one_line

_SAYS_TOO_LONG = re.compile(
    r"context[ _-]?(length|size|window)|\bn_ctx\b|max_model_len|tokens? limit|too many tokens"
    r"|(prompt|input|request|entity|payload|messages?)\b.{0,40}\btoo[ _](long|large)"
    r"|(prompt|input)[ _](length|tokens?)\b.{0,80}(exceed|should be|must)|maximum prompt length",
    re.IGNORECASE,
)
# One request is larger than the account's tokens a minute, so waiting will not help.
_ABOVE_THE_RATE = re.compile(r"request too large", re.IGNORECASE)
_SAYS_TO_WAIT = re.compile(
    r"rate[ _-]?limit|throttl|overloaded|please wait|per (min|hour|day)|try again (in|after|later)",
    re.IGNORECASE,
)
_SAYS_REFUSED = re.compile(
    r"content[ _-]?(filter|(management )?policy|exists risk)|invalid_prompt|moderation"
    r"|usage polic|data_?inspection|(inappropriate|sensitive|unsafe|prohibited)[ _]content"
    r"|(input|prompt|content|request|message)\b.{0,20}\bflagged",
    re.IGNORECASE,
)
_STATED_WINDOW = re.compile(
    r"(?:n_ctx|context[ _](?:length|size|window)|prompt length|input length of|limit)"
    r"(?:[ :=('\"]|is|of|only){1,20}(\d[\d,]{2,})|> ?(\d[\d,]{2,}) maximum",
    re.IGNORECASE,
)
_NAMES_OUTPUT_LIMIT = re.compile(
    r"max(imum)?[ _]?(completion|output|new)?[ _]?tokens", re.IGNORECASE
)
_NAMES_INPUT = re.compile(r"input|prompt|messages|request\b", re.IGNORECASE)
_MESSAGE_KEYS = ("error", "message", "Message", "detail", "msg")

_ADVICE: list[tuple[type[BaseException], str]] = [
    (ai.ModelAuthenticationError, "Check the API key that is set, and what it may use."),
    (ai.ModelQuotaExceededError, "Add credit or raise the account's limit, then resume."),
    (ai.ModelNotFoundError, "Check the model's name, and the server's address."),
    (ai.ModelRateLimitError, "Resume later, or with another model."),
    (ai.ModelConnectionError, "Check the network and the server's address, then resume."),
    (ai.ModelRequestRejectedError, "Resume, with other settings or another model if need be."),
    (ai.ModelAPIError, "Resume when the provider is back, or with another model."),
    (ai.OutputTokenLimitExceeded, "Resume with a hint to write less, or with another model."),
    (ai.UnexpectedModelBehavior, "Resume to ask again: with a hint or another model, if need be."),
]


def last_failure(error: Exception) -> Exception:
    """The error itself, or that of the last model in a chain of fallbacks."""
    while isinstance(error, ai.FallbackExceptionGroup):
        error = error.exceptions[-1]
    return error


def is_overflow(error: Exception) -> bool:
    """Whether a provider says that the request is too large, in any server's words."""
    if not isinstance(error := last_failure(error), ai.ModelAPIError):
        return False
    said = provider_message(error)
    if _NAMES_OUTPUT_LIMIT.search(said) and not (_NAMES_INPUT.search(said) or stated_window(error)):
        return False  # the error is about the output limit
    if isinstance(error, ai.ModelContextWindowExceededError) or _status(error) == 413:
        return True
    if _is_throttle(error):
        return bool(_ABOVE_THE_RATE.search(_all_said(error)))
    return not isinstance(error, ai.ModelConnectionError) and bool(
        _SAYS_TOO_LONG.search(_all_said(error))
    )


def is_refusal(error: Exception) -> bool:
    """Whether a provider's filter turned the request away for what it says."""
    if not isinstance(error := last_failure(error), ai.ModelAPIError) or is_overflow(error):
        return False
    said = f"{error.provider_error_code} {provider_message(error)}"
    return _status(error) in (None, 400, 403, 422, 451) and bool(_SAYS_REFUSED.search(said))


def is_rejection(error: Exception) -> bool:
    """Whether the provider rejected the request as invalid, for any reason."""
    return _status(last_failure(error)) in (400, 413, 422)


def may_be_size(error: Exception) -> bool:
    """Whether the request may have failed for its size. Only some errors rule that out."""
    error = last_failure(error)
    if isinstance(error, ai.ModelConnectionError):
        return error.phase not in ("pool", "connect")
    others = ai.ModelAuthenticationError | ai.ModelQuotaExceededError | ai.ModelNotFoundError
    return isinstance(error, ai.ModelAPIError) and not isinstance(error, others)


def may_be_window(error: Exception) -> bool:
    """Whether the error may come from a fixed size limit, and not from a transient shortage."""
    error = last_failure(error)
    is_unsorted = type(error) is ai.ModelAPIError  # as errors inside a stream often are
    is_crash = is_unsorted or _status(error) in (500, 502)
    return is_rejection(error) or (is_crash and not _is_throttle(error))


def stated_window(error: Exception) -> int | None:
    """The most tokens that a request may have, if the provider's error names that."""
    error = last_failure(error)
    said = _all_said(error) if isinstance(error, ai.ModelAPIError) else ""
    found = None if "byte" in said.lower() else _STATED_WINDOW.search(said)
    return int((found[1] or found[2]).replace(",", "")) if found else None


def lower_output_limit(error: Exception, sent: int) -> int | None:
    """If the provider refused `sent` as `max_tokens`, the value to try next."""
    error = last_failure(error)
    is_turned_away = isinstance(error, ai.ModelRequestRejectedError) or _status(error) == 402
    if not (isinstance(error, ai.ModelAPIError) and is_turned_away) or is_overflow(error):
        return None
    said = provider_message(error)
    if not _NAMES_OUTPUT_LIMIT.search(_all_said(error)) or sent <= limits.LEAST_ANSWER_TOKENS:
        return None
    numbers = (int(n.replace(",", "")) for n in re.findall(r"\b\d(?:,?\d){2,6}\b", said))
    return max((n for n in numbers if limits.LEAST_ANSWER_TOKENS <= n < sent), default=sent // 2)


def provider_message(error: ai.ModelAPIError) -> str:
    """The sentence that the provider wrote, out of the JSON or the page around it."""
    body = error.body
    for _ in range(10):  # a gateway wraps the error of the provider behind it
        if isinstance(body, list) and body:
            body = body[0]
        elif isinstance(body, dict):
            metadata = body.get("metadata")
            raw = metadata.get("raw") if isinstance(metadata, dict) else None
            body = raw or next(filter(None, map(body.get, _MESSAGE_KEYS)), None)
        elif isinstance(body, str) and body.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                body = json.loads(body)
    if isinstance(body, str) and body.strip():
        is_page = body.lstrip().startswith("<")
        return one_line(re.sub(r"<[^<>]*>", " ", body) if is_page else body, 400)
    return "It gave no reason." if _status(error) else one_line(error.message, 400)


def explain(error: BaseException, *, advice: bool = True) -> str:
    """A few plain lines: what went wrong, its inner cause, and what to do about it."""
    errors = _leaves(error)
    lines = list(dict.fromkeys(line for each in errors for line in _with_cause(each)))
    if len(lines) > limits.ERROR_LINES:
        more = len(lines) - limits.ERROR_LINES + 1
        lines[limits.ERROR_LINES - 1 :] = [f"And {more} more errors."]
    return "\n".join([*lines, *_advice(errors[-1]) * advice])


def describe(error: BaseException, *, advice: bool = True) -> str:
    """`explain`, after the name of the error's type. This is what a run's record says."""
    name, text = f"{type(error).__name__}: ", explain(error, advice=advice)
    return text if text.startswith(name) or isinstance(error, BaseExceptionGroup) else name + text


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _leaves(member)]
    return [error]


def _with_cause(error: BaseException) -> list[str]:
    """The error, and the one at the root of its chain if that says anything new."""
    lines, seen = [headline(error)], {id(error)}
    if isinstance(error, BackstayError | ai.ModelHTTPError):
        return lines
    while (cause := error.__cause__) is not None and id(cause) not in seen:
        seen.add(id(error := _leaves(cause)[0]))
    if len(seen) > 1 and one_line(str(error), 100).rstrip("…") not in lines[0]:
        lines.append(f"Caused by: {headline(error)}")
    return lines


def headline(error: BaseException) -> str:
    """The error as one line."""
    match error:
        case ai.ModelAuthenticationError():
            said = provider_message(error)
            return f"The provider of {error.model_name} rejected the API key: {said}"
        case ai.ModelConnectionError(phase="pool" | "connect"):
            return f"The provider of {error.model_name} cannot be reached: {error.message}"
        case ai.ModelAPIError():
            status = f" (HTTP {_status(error)})" if _status(error) else ""
            return f"The request to {error.model_name} failed{status}: {provider_message(error)}"
        case ai.UnexpectedModelBehavior():  # its own text has the whole response in it
            return one_line(error.message.partition(" Consider raising")[0], 400)
        case BackstayError():
            return str(error)
        case ValidationError():
            faults = (": ".join([*map(str, it["loc"]), it["msg"]]) for it in error.errors())
            return one_line(f"Not a valid {error.title}: {'; '.join(faults)}", 400)
    return one_line(f"{type(error).__name__}: {error}", 1_000)


def _advice(error: BaseException) -> list[str]:
    if isinstance(error, Exception) and is_overflow(error):
        return ["Shorten the instructions or the tools, or resume with a larger window."]
    return [advice for kind, advice in _ADVICE if isinstance(error, kind)][:1]


def _is_throttle(error: Exception) -> bool:
    said = _all_said(error) if isinstance(error, ai.ModelAPIError) else ""
    return _status(error) == 429 or bool(_SAYS_TO_WAIT.search(said) and not is_rejection(error))


def _status(error: Exception) -> int | None:
    return error.status_code if isinstance(error, ai.ModelHTTPError) else None


def _all_said(error: ai.ModelAPIError) -> str:
    return f"{provider_message(error)} {error.body or ''}"[:4_000]
