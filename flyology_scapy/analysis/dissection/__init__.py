"""Records as Wireshark shows them: fields, summary lines and detail trees. See docs/fields-and-filters.md."""

from flyology_scapy.analysis.dissection.dissected import Dissected, Replies
from flyology_scapy.analysis.dissection.fields import FIELDS, Field, field_named
from flyology_scapy.analysis.dissection.frames import Column
from flyology_scapy.analysis.dissection.reading import Dissection
from flyology_scapy.analysis.dissection.summary import Summary, summaries
from flyology_scapy.analysis.dissection.tree import Detail, details

__all__ = [
    "FIELDS",
    "Column",
    "Detail",
    "Dissected",
    "Dissection",
    "Field",
    "Replies",
    "Summary",
    "details",
    "field_named",
    "summaries",
]
