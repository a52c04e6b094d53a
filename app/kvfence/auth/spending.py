"""What this process knows of each account's month, by its tenant's subject and its key's id."""

from kvfence.auth.accounts import NOTHING, Spend

_Totals = dict[str, dict[str, tuple[str, Spend]]]


class Spending:
    """The database's thread writes the ledger's totals, and the event loop the rest."""

    def __init__(self) -> None:
        self.changed: dict[str, None] = {}
        """The subjects that the watch on budgets has yet to look at."""
        self._ledger: _Totals = {}
        self._seen: _Totals = {}
        self._refusals: dict[str, dict[str, tuple[str, int, int]]] = {}

    @property
    def subjects(self) -> set[str]:
        return {*self._ledger.copy(), *self._seen}

    def knows(self, subject: str) -> bool:
        return subject in self._ledger or subject in self._seen

    def in_ledger(self, subject: str, key_id: str, month: str) -> Spend:
        return _total(self._ledger, subject, key_id, month)

    def known(self, subject: str, key_id: str, month: str) -> Spend:
        """The store's count may be ahead of the ledger, and is all there is without a database."""
        return Spend(*map(max, self.in_ledger(subject, key_id, month), _total(self._seen, subject, key_id, month)))

    def is_refused(self, subject: str, key_id: str, month: str, measure: int, limit: int) -> bool:
        """Whether the account's last miss in this process did not fit in this budget."""
        return self._refusals.get(subject, {}).get(key_id) == (month, measure, limit)

    def read_from_ledger(self, subject: str, key_id: str, month: str, total: Spend) -> None:
        self._ledger.setdefault(subject, {})[key_id] = month, total
        self.changed[subject] = None

    def saw(self, subject: str, key_id: str, month: str, total: Spend) -> None:
        most = Spend(*map(max, total, _total(self._seen, subject, key_id, month)))
        self._seen.setdefault(subject, {})[key_id] = month, most
        self._refusals.get(subject, {}).pop(key_id, None)
        self.changed[subject] = None

    def refused(self, subject: str, key_id: str, month: str, measure: int, limit: int) -> None:
        self._refusals.setdefault(subject, {})[key_id] = month, measure, limit

    def forget(self, subject: str) -> None:
        for by_subject in (self._ledger, self._seen, self._refusals, self.changed):
            by_subject.pop(subject, None)


def _total(totals: _Totals, subject: str, key_id: str, month: str) -> Spend:
    found = (by_key := totals.get(subject)) and by_key.get(key_id)
    return found[1] if found and found[0] == month else NOTHING
