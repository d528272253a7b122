from tests.support.servers import answering, free_port, program  # noqa: F401
