from tests.support.hub_fixture import hub  # noqa: F401
