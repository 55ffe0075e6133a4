"""Runs a sample's `main` in this process, which saves loading its libraries for each test."""

import importlib
import sys

import pytest
from services import ROOT


@pytest.fixture(autouse=True)
def among_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "samples")


@pytest.fixture
def main(services, monkeypatch, capsys):
    def run_main(name, *arguments, status=0):
        words = [name, *map(str, arguments), "--nodes", services[0].address]
        monkeypatch.setattr(sys, "argv", words)
        capsys.readouterr()
        try:
            importlib.import_module(name).main()
            ended_with = 0
        except SystemExit as end:
            ended_with = end.code
        printed = capsys.readouterr()
        assert ended_with == status, printed.err
        return printed

    return run_main
