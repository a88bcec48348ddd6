"""All that Muster's other packages may use of `barrier`, beyond its public names."""

from muster.barrier._codec import Encoder, decode_values, dtype_from, dtype_name, is_bare_array
from muster.barrier._exchange import vote
from muster.barrier._naming import Scope, current_scope, digest, run_in_scope, scope_at
from muster.barrier._process import abandon_scope
from muster.barrier._threads import in_parallel, start_thread
