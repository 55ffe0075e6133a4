"""A contract for import-linter, which `make lint` runs. setup.cfg has the others."""

import graphlib

from importlinter import Contract, ContractCheck, output


class NoCycles(Contract):
    """No files import each other in a circle, even for types or inside a function."""

    def check(self, graph, verbose):
        imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["cycle"]))
