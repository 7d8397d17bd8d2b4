"""Your own field for a table's column: python -m runner experiment=mail"""

from collections import Counter


class Domain:
    """An address as one feature for each of the commonest domains."""

    def fit(self, values: list[str | None]) -> list[str]:
        return [domain for domain, _ in Counter(map(self.domain, values)).most_common(10)]

    def encode(self, values: list[str | None], state: list[str]) -> list[list[float]]:
        return [[float(self.domain(value) == domain) for domain in state] for value in values]

    @staticmethod
    def domain(address: str | None) -> str:
        return (address or "").rpartition("@")[2]
