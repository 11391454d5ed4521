/* A program that uses every NVTX call that kprof receives. It needs NVIDIA's headers. */
#include <errno.h>
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static nvtxEventAttributes_t attributes(nvtxMessageType_t type, nvtxMessageValue_t message) {
    return (nvtxEventAttributes_t){
        .version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
        .messageType = type, .message = message,
    };
}

#define WITH(type, member, value) \
    ((nvtxEventAttributes_t[]){attributes(type, (nvtxMessageValue_t){.member = value})})
#define CHARS(text) WITH(NVTX_MESSAGE_TYPE_ASCII, ascii, text)
#define WIDE(text) WITH(NVTX_MESSAGE_TYPE_UNICODE, unicode, text)
#define REGISTERED(handle) WITH(NVTX_MESSAGE_TYPE_REGISTERED, registered, handle)

static void every_form(void) {
    nvtxInitialize(NULL); /* NVTX's own search for a tool changes errno */
    errno = EDOM;
    int level = nvtxRangePushA("chars");
    printf("push gave %d, and errno is %s\n", level, errno == EDOM ? "kept" : "changed");
    nvtxRangePushW(L"wide \u00e9\u6c42\U0001F600");
    nvtxRangePushEx(CHARS("attributes"));
    for (int i = 0; i < 3; i++) printf("pop gave %d\n", nvtxRangePop());
    nvtxMarkA("mark chars");
    nvtxMarkW(L"mark wide");
    nvtxMarkEx(WIDE(L"mark attributes"));
    nvtxRangeId_t ids[] = {
        nvtxRangeStartA("start"), nvtxRangeStartW(L"start"), nvtxRangeStartEx(CHARS("start")),
    };
    for (int i = 0; i < 3; i++) nvtxRangeEnd(ids[i]);

    nvtxDomainHandle_t domain = nvtxDomainCreateA("lib");
    nvtxStringHandle_t string = nvtxDomainRegisterStringA(domain, "registered");
    nvtxDomainRangePushEx(domain, REGISTERED(string));
    nvtxDomainRangePushEx(domain, REGISTERED(nvtxDomainRegisterStringW(domain, L"\u6c42")));
    nvtxDomainRangePop(nvtxDomainCreateW(L"lib")); /* the same domain */
    nvtxDomainRangePop(domain);
    nvtxDomainMarkEx(domain, REGISTERED(string));
    nvtxDomainRangeEnd(domain, nvtxDomainRangeStartEx(domain, WIDE(L"start")));
    nvtxNameCategoryA(1, "ignored");
    nvtxDomainDestroy(domain);
}

static void bad_input(void) {
    static char long_name[100000];
    static wchar_t long_wide_name[100000];
    memset(long_name, 'x', sizeof long_name - 1);
    for (int i = 0; i < 99999; i++) long_wide_name[i] = 0x7FFFFFFF; /* not a code point */
    nvtxDomainHandle_t domain = nvtxDomainCreateA(long_name);
    nvtxDomainMarkEx(domain, CHARS(long_name));
    nvtxDomainMarkEx(domain, WIDE(long_wide_name));
    nvtxMarkA("not UTF-8 \xff\033[2J");
    nvtxRangePushA(NULL);
    nvtxRangePushW(L"");
    nvtxRangePushEx(NULL);
    nvtxRangePushEx(REGISTERED(NULL));
    nvtxRangePushEx(&(nvtxEventAttributes_t){.size = 4, .messageType = 1, .message.ascii = "no"});
    for (int i = 0; i < 5; i++) nvtxRangePop();
    nvtxRangeId_t id = nvtxRangeStartA("ended twice");
    nvtxRangeEnd(0);
    nvtxRangeEnd(id + 12345);
    nvtxRangeEnd(id);
    nvtxRangeEnd(id);
    for (int i = 0; i < 20000; i++) nvtxRangePushA("deep"); /* more than a track holds */
    for (int i = 0; i < 20000; i++) nvtxRangePop();
    nvtxRangePushA("afterwards");
    nvtxRangePop();
}

static void *work(void *range) {
    for (int i = 0; i < 1000; i++) {
        nvtxRangePushA("work");
        nvtxRangeEnd(nvtxRangeStartA("item"));
        nvtxRangePop();
    }
    nvtxRangeEnd(*(nvtxRangeId_t *)range);
    return NULL;
}

static void threads_and_fork(void) {
    pthread_t threads[4];
    nvtxRangeId_t ranges[4];
    nvtxRangePushA("main");
    for (int i = 0; i < 4; i++) {
        ranges[i] = nvtxRangeStartA("handed over");
        pthread_create(&threads[i], NULL, work, &ranges[i]);
    }
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    pid_t child = fork();
    nvtxRangePop();
    if (child) {
        waitpid(child, NULL, 0);
    } else {
        nvtxRangePushA("child");
        nvtxRangePop();
    }
}

int main(int count, char **arguments) {
    const char *name = count > 1 ? arguments[1] : "";
    if (strcmp(name, "bad") == 0) bad_input();
    else if (strcmp(name, "threads") == 0) threads_and_fork();
    else every_form();
    return 0;
}
