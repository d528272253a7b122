from tests.support.servers import free_port  # noqa: F401
from tests.support.unity import *  # noqa: F403
from tests.support.unity import log_entries as heard  # noqa: F401
from tests.support.unity import unity_file as unitys  # noqa: F401
