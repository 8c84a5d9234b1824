"""Format 1 to format 2, for graph nodes and built-in types."""

from phifit.saving.migration.entry import Entry

# The format-2 name of each renamed primitive.
_PRIMITIVES = {
    "data": "input",
    "mask": "dropout_mask",
    "put": "index_add",
    "join": "concatenate",
    "chain": "multiply_no_nan",
    "gate": "relu_backward",
    "tanh_chain": "tanh_backward",
    "lookup": "gather",
    "scatter": "scatter_add",
    "bucket": "bucketize",
    "total": "sum_over_rows",
    "outer_total": "outer_sum_over_rows",
    "scatter_total": "scatter_sum_over_rows",
}


def migrate_entry(entry: Entry) -> None:
    match entry.source_tag:
        case "graph.Body":
            entry.rename("graph.LoopBody")
        case "node":
            entry.rename(is_per_row="rows").add(op=_PRIMITIVES.get(entry["op"], entry["op"]))
            if entry.source["op"] == "parameter":
                entry.rename(offset="start")
        case "key":
            entry.rename("sentinel")
        case "texts":
            entry.rename("string_array")
        case "objects":
            entry.rename("object_array")
        case "times":
            entry.rename("time_array")
        case "precision":
            entry.rename("dtype")
