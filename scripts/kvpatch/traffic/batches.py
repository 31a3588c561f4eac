"""Batch files of OpenAI's and Anthropic's: which result answers which request."""

from kvpatch.traffic import replies, text_formats
from kvpatch.traffic.files import Ledger
from kvpatch.traffic.records import Fields, checked

_RESULT_KEYS = {"response", "result", "error"}


def is_result(fields: Fields) -> bool:
    is_request = "params" in fields or not text_formats.REQUEST_KEYS.isdisjoint(fields)
    has_result = not _RESULT_KEYS.isdisjoint(fields)
    return "custom_id" in fields and has_result and not is_request


def as_logged(fields: Fields) -> Fields:
    """Give Anthropic's form of a request that of OpenAI's."""
    if "params" not in fields or not text_formats.REQUEST_KEYS.isdisjoint(fields):
        return fields
    others = {key: value for key, value in fields.items() if key != "params"}
    return others | {"url": "/v1/messages", "body": fields["params"]}


def response(result: Fields) -> Fields:
    """Return what to add to the request's record. A failure adds nothing."""
    anthropics = checked(result.get("result") or {}, Fields, "result").get("message")
    found = {"response": result.get("response") or anthropics}
    return found if found["response"] and replies.of_record(found) else {}


class Pairs:
    """An id is unique only within its batch, and a file may hold several batches."""

    def __init__(self) -> None:
        self.result_of: dict[int, int] = {}
        """By their numbers in the file."""
        self._unpaired: dict[tuple[str, bool], list[tuple[int, int]]] = {}
        """Numbers and lines, by id and by whether they are results."""

    def add(self, fields: Fields, entry: int, ledger: Ledger) -> None:
        name, answers = str(fields["custom_id"]), is_result(fields)
        if answers and not response(fields):
            ledger.remark("Batch requests that failed, replayed with no reply")
        elif not answers and "response" in fields:
            return
        others = self._unpaired.pop((name, not answers), [])
        if len(others) > 1:
            raise ValueError(
                f"custom_id `{name[:40]}` may mean line {others[0][1]} or line "
                f"{others[1][1]}: put each batch's results right after that batch"
            )
        if not others:
            self._unpaired.setdefault((name, answers), []).append((entry, ledger.line))
        elif answers:
            self.result_of[others[0][0]] = entry
        else:
            self.result_of[entry] = others[0][0]

    def count_strays(self, ledger: Ledger) -> None:
        for (_, answers), places in self._unpaired.items():
            if answers:
                remark = "Batch results with no request, left out"
                ledger.remark(remark, places[0][1], len(places))
