"""Contracts for import-linter that cover a new module or package without an edit."""

import graphlib
import re
import sys

from importlinter import Contract, ContractCheck, fields, output
from importlinter.application import contract_utils

STANDARD = {*sys.stdlib_module_names, "annotationlib"}  # new in Python 3.14


class AllowedImports(Contract):
    """Modules matching `importers` may import the standard library and modules matching `allowed`."""

    importers = fields.StringField()
    allowed = fields.StringField()

    def check(self, graph, verbose):
        broken = [
            f"{importer} imports {imported}"
            for importer in sorted(graph.modules)
            if re.fullmatch(self.importers, importer)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if imported not in STANDARD and not re.fullmatch(self.allowed, imported)
        ]
        return ContractCheck(kept=not broken, metadata={"broken": broken})

    def render_broken_contract(self, check):
        for line in check.metadata["broken"]:
            output.print_error(line)


class NoCircles(Contract):
    """No chain of imports leads back to where it began, also by way of an import inside a function."""

    ignore_imports = fields.SetField(subfield=fields.ImportExpressionField())

    def check(self, graph, verbose):
        contract_utils.remove_ignored_imports(graph, self.ignore_imports, contract_utils.AlertLevel.ERROR)
        imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" is imported by ".join(check.metadata["circle"]))
