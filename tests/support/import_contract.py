"""An import-linter contract by allow-list, so that a new module or package is covered without an edit."""

import re
import sys

from importlinter import Contract, ContractCheck, fields, output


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
            if imported not in sys.stdlib_module_names and not re.fullmatch(self.allowed, imported)
        ]
        return ContractCheck(kept=not broken, metadata={"broken": broken})

    def render_broken_contract(self, check):
        for line in check.metadata["broken"]:
            output.print_error(line)
