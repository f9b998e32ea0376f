"""Display filters, with the syntax and meaning of Wireshark 4.0. See docs/fields-and-filters.md."""

from flyology_scapy.analysis.filters.compiler import DisplayFilter
from flyology_scapy.analysis.filters.syntax import FilterError

__all__ = ["DisplayFilter", "FilterError"]
