"""The public functions `save` and `load`."""

import json
import os
from typing import Any

from sklearn.utils.validation import check_is_fitted

from phifit.data.atomic_write import write_atomically
from phifit.saving.container import encode_container, read_container
from phifit.saving.migration import convert_version_1
from phifit.saving.reader import read_entries
from phifit.saving.states import ESTIMATORS
from phifit.saving.writer import write_entries


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator to a file that this and every later release can load.

    The file contains no code: user-defined layers and formulas are stored as their traced graphs.

    Parameters
    ----------
    model : Regressor, Classifier, Forecaster or Dynamics
        A fitted estimator. Attributes that were added to it or to its feature functions are stored too.
    path : str or path-like
        The output file, by convention with the suffix ".phifit". An existing file is replaced atomically.

    Returns
    -------
    None

    Raises
    ------
    NotFittedError
        If `model` is not fitted.
    TypeError
        If `model` is of another class, or has an attribute of an unsupported type.
    ValueError
        If `model` contains code that cannot be traced, or exceeds the size limits of a file.

    See Also
    --------
    load : Read the file.
    export : Write a model that predicts without phifit.

    Examples
    --------
    >>> import tempfile
    >>> model = pf.Regressor(pf.Polynomial(1), l2=0).fit([0, 1, 2], [1, 3, 5])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     pf.save(model, f"{directory}/line.phifit")
    ...     pf.load(f"{directory}/line.phifit").predict([10]).round(6)
    array([21.])
    """
    if type(model) not in ESTIMATORS:
        names = [cls.__name__ for cls in ESTIMATORS]
        raise TypeError(f"model must be one of {names}, got a {type(model).__name__}.")
    check_is_fitted(model)
    entries, tensors = write_entries(model)
    try:  # fail now, while the model is still in memory
        read_entries(json.loads(json.dumps(entries)), tensors)
    except ValueError as error:
        raise ValueError(f"The model cannot be saved, since it would not load again: {error}.") from error
    write_atomically(path, encode_container(entries, tensors))


def load(path: str | os.PathLike[str]) -> Any:
    """Read an estimator that `save` wrote in this or an earlier release. Nothing in the file is executed.

    Parameters
    ----------
    path : str or path-like
        The model file.

    Returns
    -------
    Regressor, Classifier, Forecaster or Dynamics
        The fitted estimator. A regressor or classifier has `device="cpu"`.

    Raises
    ------
    FileNotFoundError
        If `path` is not a file.
    ValueError
        If the file is not a model file, is corrupt, is larger than 4 GiB, or has a newer format version.

    See Also
    --------
    save : Write the file.

    Examples
    --------
    >>> import tempfile
    >>> model = pf.Classifier(pf.Polynomial(1)).fit([0, 1, 8, 9], list("aabb"))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     pf.save(model, f"{directory}/classifier.phifit")
    ...     pf.load(f"{directory}/classifier.phifit").classes_
    array(['a', 'b'], dtype='<U1')
    """
    version, entries_json, tensors = read_container(path)
    try:
        entries = json.loads(entries_json)
        if version == 1:
            entries, tensors = convert_version_1(entries, tensors)
        model = read_entries(entries, tensors)
    except Exception as error:  # edited entries can make a constructor raise any exception
        raise ValueError(f"{path} does not describe a valid model: {error}.") from error
    if type(model) not in ESTIMATORS:
        raise ValueError(f"{path} does not describe a valid model: it holds a {type(model).__name__}.")
    return model
