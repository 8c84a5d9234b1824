"""Gives the examples in docstrings the two imports that they take for granted."""

import numpy as np
import pytest

import phifit


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(pf=phifit, np=np)
