"""Parquet and Arrow: one column of a table."""

from collections.abc import Iterator
from typing import Any

from pretrain.data.readers.fields import side_names, split_field, text_of
from pretrain.data.readers.opening import LONGEST_RECORD, TOO_LONG, BadRecord, TextFile
from pretrain.errors import UserError, is_transient

_ROWS_AT_ONCE = 128


def read_columnar(file: TextFile, field: str, as_records: bool = False) -> Iterator[Any]:
    """Parquet, and Arrow's file and stream formats. The file's `line` counts rows."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        if file.head.startswith(b"PAR1"):
            table = parquet.ParquetFile(file.raw, buffer_size=2**20, pre_buffer=False)
            name, inner = _column(file, field, table.schema_arrow.names)
            beside = side_names(table.schema_arrow.names) if as_records else []
            batches = _parquet_batches(table, name, beside)
        elif file.head.startswith(b"ARROW1"):
            table = pa.ipc.open_file(file.raw)
            name, inner = _column(file, field, table.schema.names)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file.raw)
            name, inner = _column(file, field, batches.schema.names)
        for batch in batches:
            if as_records:
                yield from records_of(file, batch, name)
                continue
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                values = batch.column(name).slice(start, _ROWS_AT_ONCE)
                values.validate(full=True)
                yield from _rows(file, values.to_pylist(), inner)
    except BadRecord as problem:
        raise UserError(f"{file.name}, row {file.line + 1} or soon after: {problem}.") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if is_transient(error):
            raise
        raise UserError(
            f"{file.name}, row {file.line + 1}: the file is cut short or damaged "
            f"({str(error).strip()[:200]}); copy or download it again."
        ) from None


def records_of(file: TextFile, batch: Any, name: str) -> Iterator[dict[str, Any]]:
    """One column, and those that bear on it. Lists of integers come as arrays."""
    import pyarrow as pa

    def values(column: Any) -> Any:
        column.validate(full=True)
        is_ids = pa.types.is_integer(getattr(column.type, "value_type", pa.null()))
        if is_ids and not column.flatten().null_count:
            return column.to_numpy(zero_copy_only=False)
        if file.options.has_old_rules or "struct" not in str(column.type):
            return column.to_pylist()
        return [_without_nulls(value) for value in column.to_pylist()]

    names = list(dict.fromkeys([name, *side_names(batch.schema.names)]))
    for start in range(0, len(batch), _ROWS_AT_ONCE):
        columns = [values(batch.column(name).slice(start, _ROWS_AT_ONCE)) for name in names]
        for row in zip(*columns, strict=True):
            file.line += 1
            yield dict(zip(names, row, strict=True))


def _without_nulls(value: Any, in_list: bool = False) -> Any:
    """A table gives each struct of a list the keys of all, so a tool call gets another's arguments."""
    if isinstance(value, list):
        return [_without_nulls(item, True) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or not in_list}
        return {key: _without_nulls(item, in_list) for key, item in kept.items()}
    return value


def _parquet_batches(table: Any, name: str, beside: list[str]) -> Iterator[Any]:
    """A row group says how large its column is before it is decompressed, so long rows come few at a time."""
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        columns = map(group.column, range(group.num_columns))
        size = sum(
            c.total_uncompressed_size for c in columns if f"{c.path_in_schema}.".startswith(f"{name}.")
        )
        if size > 4 * LONGEST_RECORD * max(group.num_rows, 1):  # a character has at most 4 bytes
            raise BadRecord(TOO_LONG)
        rows = min(max(1, 2**22 * group.num_rows // max(size, 1)), _ROWS_AT_ONCE)
        yield from table.iter_batches(rows, [index], list(dict.fromkeys([name, *beside])), use_threads=False)


def _column(file: TextFile, field: str, names: list[str]) -> tuple[str, str]:
    try:
        return split_field(field, names)
    except BadRecord as problem:
        raise UserError(f"{file.name}: {problem}.") from None


def _rows(file: TextFile, values: list[Any], inner: str) -> Iterator[str | BadRecord]:
    for value in values:
        file.line += 1
        try:
            yield text_of(value, inner)
        except BadRecord as problem:
            yield problem
