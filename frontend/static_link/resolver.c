/*
 * Restricts getaddrinfo in a statically linked program to glibc's built-in sources.
 *
 * Any other module in the host's nsswitch.conf, such as myhostname or resolve, would be loaded
 * together with the host's libc.so.6, which works only if that is the glibc of the build.
 */

#include <netdb.h>
#include <nss.h>
#include <pthread.h>

__typeof__(getaddrinfo) __real_getaddrinfo, __wrap_getaddrinfo;

static int configuration_status;

static void configure_sources(void) {
    configuration_status = __nss_configure_lookup("hosts", "files dns");
}

int __wrap_getaddrinfo(const char *node, const char *service, const struct addrinfo *hints,
                       struct addrinfo **result) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, configure_sources);
    return configuration_status == 0 ? __real_getaddrinfo(node, service, hints, result) : EAI_FAIL;
}
