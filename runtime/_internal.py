"""All that Muster's other packages may use of `runtime`, beyond its public names."""

from muster.runtime._buckets import BucketLayout, layout_of, s3_settings
from muster.runtime._checks import check_integer, check_seconds
from muster.runtime._events import announce
from muster.runtime._identity import SECRET, enrol, identity_from, secret
from muster.runtime._ids import look_up_ids, process_index, publish_id
from muster.runtime._jax import (
    Coordinator,
    PlainArray,
    ServiceError,
    array_in,
    assembler,
    backend_started,
    coordinator,
    has_preemption_service,
    has_tpu,
    is_connected,
    is_single_device_sharding,
    is_whole_program,
    may_use_tpu,
    option,
    preemption_noticed,
    single_device_sharding,
    skip_teardown,
)
from muster.runtime._lifecycle import (
    SigtermCatcher,
    cover_worker,
    fail_at_exit,
    flush_output,
    is_clean_exit,
    is_interactive,
    on,
    run_after_success,
    uncaught_error,
)
from muster.runtime._link import (
    RAM_RUNS,
    Notice,
    Point,
    hold_spare_at,
    invite_spare,
    launcher,
    tell_launcher,
)
from muster.runtime._monitor import (
    HANG_STATUS,
    NO_STEP,
    PAGE,
    Clock,
    ProgressPage,
    describe_stack,
    new_page,
)
from muster.runtime._monitored import (
    keep_alive,
    kept_alive,
    note_error,
    progress_page,
    restoring,
    start_monitor,
    start_monitor_for_launcher,
    watchdog_paused,
)
from muster.runtime._placement import is_key
from muster.runtime._rendezvous import LOOPBACK, route_to
from muster.runtime._rendezvous import join as join_address
from muster.runtime._rendezvous import reserve as reserve_port
from muster.runtime._start._compilation import cache_variables
from muster.runtime._start._devices import slice_of
from muster.runtime._stores import (
    KeyValueStore,
    StoreRequest,
    absent_version,
    describe_store_error,
    is_there_after_all,
    store_root,
    store_spec,
)
from muster.runtime._text import (
    describe_error,
    describe_group,
    describe_groups,
    describe_hosts,
    describe_processes,
    describe_size,
    printable,
    spans,
)
from muster.runtime._tls import Identity, tls_context
