"""The paper's three experiments: their populations, tables and figures."""

from jsoftmin.experiments._figures import figure1, figure2, figure3
from jsoftmin.experiments._populations import (
    REGIMES,
    Bandit,
    Population,
    experiment1,
    experiment2,
    experiment3,
)
from jsoftmin.experiments._reproduce import reproduce
from jsoftmin.experiments._table import Table
from jsoftmin.experiments._tables import table1, table2, table3, table4, table5

__all__ = [
    "REGIMES",
    "Bandit",
    "Population",
    "Table",
    "experiment1",
    "experiment2",
    "experiment3",
    "figure1",
    "figure2",
    "figure3",
    "reproduce",
    "table1",
    "table2",
    "table3",
    "table4",
    "table5",
]
